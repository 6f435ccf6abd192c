"""Objects with the types that the API server guarantees, and any content at all."""

from hypothesis import strategies as st

from vgpu_api import names
from vgpu_operator.parsing import conventions
from vgpu_operator.parsing.dialects import hami, translation

amounts = st.one_of(
    st.sampled_from(["0", "1", "2", "8", "30", "50", "100", "101", "200", "4096", "8Gi", "1.5Gi"]),
    st.integers(-5, 70_000).map(str),
    st.from_regex(
        r"[0-9]{1,22}(\.[0-9]{1,12})?([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,3})?", fullmatch=True
    ),
)
_WORDS = ["true", "false", "spread", "binpack", "numa", "hard", "mig", "A100", "*", "0.5", "main"]
_JSON = ['{"gpu": {"requiredTopologyScope": "NUMANode"}}', '{"gpu": 1}', "[" * 5000, "{}", "null"]
texts = st.one_of(amounts, st.sampled_from(_WORDS + _JSON), st.text(max_size=20))

_FOREIGN = [name for dialect in translation.DIALECTS for name in dialect.resources]
_RESOURCES = [*names.RESOURCES, *(name for name in _FOREIGN if "/" in name), "cpu", "memory"]
_KEYS = [
    *(value for value in vars(names).values() if str(value).startswith(names.PREFIX)),
    *(key for each in conventions.CONVENTIONS for key in each.gang + each.size + each.queue),
    *(name for name in _FOREIGN if "/" not in name),
    hami.MODELS,
    hami.NOT_MODELS,
    "gpu-fraction-container-name",
    "hami.io/gpu-scheduler-policy",
    "nvidia.com/numa-bind",
    "nvidia.com/use-gpuuuid",
    "nvidia.com/vgpu-mode",
    "scheduling.koordinator.sh/device-allocate-hint",
    "scheduling.koordinator.sh/gpu-partition-spec",
    "volcano.sh/vgpu-mode",
]
_VARIABLES = ["NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_SM_LIMIT", "X"]


def _some_of(keys, values, most):
    return st.dictionaries(st.sampled_from(keys), values, max_size=most)


_limits = st.one_of(
    *(
        _some_of([name for name in _RESOURCES if name.startswith(prefix)], amounts, 3)
        for prefix in ("", "vgpu", "nvidia", "volcano", "koordinator")
    )
)


@st.composite
def pods(draw, name="p"):
    def container(name, **more):
        variables = draw(_some_of(_VARIABLES, texts, 1)) if draw(st.integers(0, 4)) == 4 else {}
        env = [{"name": key, "value": value} for key, value in variables.items()]
        more["envFrom"] = draw(st.sampled_from([[], [{"secretRef": {"name": "s"}}]]))
        return {"name": name, "resources": {"limits": draw(_limits)}, "env": env, **more}

    init = draw(st.sampled_from([None, None, {}, {"restartPolicy": "Always"}]))
    return {
        "metadata": {
            "name": name,
            "namespace": "default",
            "annotations": draw(_some_of(_KEYS, texts, 3)),
            "labels": draw(_some_of(_KEYS, st.sampled_from(["", "a", "2", "false"]), 1)),
        },
        "spec": {
            "schedulerName": draw(st.sampled_from(["default-scheduler", "vgpu", "volcano"])),
            "priority": draw(st.sampled_from([0, 5, -(2**31)])),
            "initContainers": [] if init is None else [container("init", **init)],
            "containers": [container(n) for n in ["main", "second"][: draw(st.integers(1, 2))]],
        },
    }


_names = st.sampled_from(["a", "2", "default", "false"])
queues = st.dictionaries(
    _names,
    st.fixed_dictionaries(
        {},
        optional={
            "parent": _names,
            "guaranteed": amounts,
            "limit": amounts,
            "weight": st.sampled_from([1, 5e-324, 0.1, 1e6]),
        },
    ),
)

_numbers = st.sampled_from([0, 1, 1000, 81_400, 2**24])
cards = st.lists(
    st.fixed_dictionaries(
        {"uuid": st.text("ab", min_size=1, max_size=3), "memoryMiB": _numbers},
        optional={
            "index": st.integers(0, 70),
            "model": st.text(max_size=5),
            "maxSliceMiB": _numbers,
            "foreignMiB": _numbers,
            "slots": st.sampled_from([0, 1, 1000]),
            "cost": st.sampled_from([1e-9, 1, 1000]),
            "topology": st.fixed_dictionaries(
                {}, optional=dict.fromkeys(["nvlinks", "pcie"], st.lists(st.integers(0, 50)))
            ),
        },
    ).map(lambda card: card | {"healthy": True}),
    min_size=1,
    max_size=4,
)

documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: (
        st.lists(inner, max_size=3)
        | _some_of(
            [
                *("kind", "metadata", "name", "annotations", "spec", "template", "containers"),
                *("resources", "limits", "env", "tolerations", names.GPU, hami.MEMORY),
            ],
            inner,
            4,
        )
    ),
)
