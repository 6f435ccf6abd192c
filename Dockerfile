# For amd64 and arm64: every dependency has wheels for both, so no compiler is needed.
# The tests take their version of Python from this line.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY api api
COPY cli cli
COPY crds crds
COPY manifests/vgpu.yaml manifests/
COPY nodeagent nodeagent
COPY operator operator
COPY protos protos
RUN ["python3", "-m", "venv", "/opt/vgpu"]
RUN ["/opt/vgpu/bin/pip", "install", "--no-cache-dir", "--only-binary=:all:", "."]

FROM ${BASE}
COPY --from=build /opt/vgpu /opt/vgpu
ENV PATH=/opt/vgpu/bin:/usr/local/bin:/usr/bin:/bin
USER 65532
ENTRYPOINT ["vgpu"]
