"""Makes a bare test pod look like one that a controller made: about 6 KiB once it is stored."""

import uuid

_WORKLOADS = 400
_TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"


def dress(manifest, rng):
    """Like a StatefulSet's pods, no two have the same labels. The server adds `managedFields`."""
    metadata, spec = manifest["metadata"], manifest["spec"]
    app = f"serving-{rng.randrange(_WORKLOADS)}"
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": app}
    owner["uid"] = str(uuid.uuid5(uuid.NAMESPACE_OID, app))
    metadata["ownerReferences"] = [owner | {"controller": True, "blockOwnerDeletion": True}]
    metadata["labels"] |= {
        "app.kubernetes.io/name": "model-server",
        "app.kubernetes.io/instance": app,
        "app.kubernetes.io/managed-by": "Helm",
        "controller-revision-hash": f"{app}-{owner['uid'][:8]}",
        "statefulset.kubernetes.io/pod-name": metadata["name"],
    }
    metadata["annotations"] |= {"prometheus.io/scrape": "true", "prometheus.io/port": "8000"}
    token = f"kube-api-access-{rng.getrandbits(20):05x}"
    spec["containers"][0] |= _server(app, token)
    spec["serviceAccountName"] = "default"
    spec["volumes"] = [
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
        {"name": token, "projected": {"sources": _token_sources()}},
    ]
    return manifest


def _server(app, token):
    probe = {"httpGet": {"path": "/health", "port": "http"}}
    settings = {
        "MODEL": f"/models/{app}",
        "LOG_LEVEL": "info",
        "HF_HOME": "/models/cache",
        "OMP_NUM_THREADS": "4",
        "TOKENIZERS_PARALLELISM": "false",
        "OTEL_SERVICE_NAME": app,
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.monitoring.svc:4317",
    }
    return {
        "args": ["--model=$(MODEL)", "--port=8000", "--max-model-len=8192"],
        "env": [
            *({"name": name, "value": value} for name, value in settings.items()),
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "ports": [{"name": "http", "containerPort": 8000}],
        "readinessProbe": probe,
        "livenessProbe": probe,
        "startupProbe": probe | {"failureThreshold": 60},
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            {"name": token, "mountPath": _TOKEN_FOLDER, "readOnly": True},
        ],
    }


def _token_sources():
    namespace = {"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}
    return [
        {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {"downwardAPI": {"items": [namespace]}},
    ]
