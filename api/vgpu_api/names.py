"""The public names: resources, pod keys and container variables."""

GROUP = "vgpu.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
PREFIX = f"{GROUP}/"
SCHEDULER = "vgpu"
DEFAULT_SCHEDULER = "default-scheduler"
LEASE = "vgpu-operator"
WEBHOOK = "vgpu-webhook"  # The MutatingWebhookConfiguration, and its Secret.
BAR_WEBHOOK = "bar.vgpu.io"

GPU = "vgpu.io/gpu"
MEMORY = "vgpu.io/memory"
MEMORY_PERCENT = "vgpu.io/memory-percent"
CORES = "vgpu.io/cores"
RESOURCES = (GPU, MEMORY, MEMORY_PERCENT, CORES)

# NVIDIA's GPU Operator knows GPUs by the start of this name. A driver upgrade evicts the pods that
# have it, even at zero, and counts as done once the Node lists it.
GPU_OPERATOR_MARK = "nvidia.com/gpu.sliced"

SLICES = "vgpu.io/slices"
HOLD = "vgpu.io/hold"
RESIZE = "vgpu.io/resize"
RESIZE_RECORD = "vgpu.io/resize-record"
PROVISIONAL = "vgpu.io/provisional"
TAKEOVER = "vgpu.io/takeover"
INTENTS = "vgpu.io/intents"  # On the Lease.
QUOTA_ORDER = "vgpu.io/quota-order"
WOKEN = "vgpu.io/woken"  # Each change has a controller try again to create its pods.
REPLACES_IDLE = "vgpu.io/replaces-idle"
UNTRACKED = "vgpu.io/untracked"
ASKED = "vgpu.io/asked"
ADOPT = "vgpu.io/adopt"
ENABLED = "vgpu.io/enabled"
MODELS = "vgpu.io/models"
NOT_MODELS = "vgpu.io/not-models"
GPUS = "vgpu.io/gpus"
NOT_GPUS = "vgpu.io/not-gpus"
POOL = "vgpu.io/pool"
MIG = "vgpu.io/mig"
PLACEMENT = "vgpu.io/placement"
TOPOLOGY = "vgpu.io/topology"
ISOLATION = "vgpu.io/isolation"
PRELOAD = "vgpu.io/preload"
MOVABLE = "vgpu.io/movable"
QUEUE = "vgpu.io/queue"
GANG = "vgpu.io/gang"
GANG_MIN = "vgpu.io/gang-min"
GANG_TOPOLOGY = "vgpu.io/gang-topology"
GANG_TOPOLOGY_PREFERRED = "vgpu.io/gang-topology-preferred"
GANG_SUCCEEDED = "vgpu.io/gang-succeeded"
PINNED = ".env.vgpu.io/"  # Between a container's name and a variable's, in an annotation's key.

ENV_GPUS = "VGPU_GPUS"
ENV_MEMORY_MIB = "VGPU_MEMORY_MIB"
ENV_CORES = "VGPU_CORES"
ENV_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
