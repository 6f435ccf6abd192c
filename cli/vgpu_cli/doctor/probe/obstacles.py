"""Why the probe's pod has no report, and the cure."""

from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.objects import Body
from vgpu_cli.doctor.findings import AGENT_LOG, OPERATOR_LOG, REINSTALL, Finding, error

RUNTIME_FIX = (
    "Install NVIDIA's container toolkit on the node. Then make a CDI spec with nvidia-ctk cdi "
    "generate, or set the chart's runtimeClassName to the class of NVIDIA's runtime."
)
_CLASS_FIX = "Set the chart's runtimeClassName to a class that this node's runtime has, or to none."
_IMAGE_FIX = "Set the chart's image to one that this node can pull, and its imagePullSecrets."
_PATIENCE_FIX = "If the node is only slow, as on its first pull of the image, raise --timeout."
# The kubelet would try again, but these do not pass by themselves.
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


def of_refusal(refusal: KubeError) -> Finding:
    fixes = {
        "RuntimeClass": _CLASS_FIX,
        "PriorityClass": f"The installed version is older than this command. {REINSTALL}",
        "cannot create resource": "Run this as an administrator.",
    }
    usual = "Let our namespace past the quota or the policy that it names."
    fix = next((fix for words, fix in fixes.items() if words in str(refusal)), usual)
    return error(f"The pod was not created: {refusal}", "Try again." if refusal.retryable else fix)


def state_of(pod: Body, kind: str) -> Body:
    """Returns the details of the container's state, or nothing if it is in another state."""
    [status] = pod["status"].get("containerStatuses") or [{}]
    state: Body = status.get("state", {}).get(kind, {})
    return state


def is_over(pod: Body) -> bool:
    stuck = state_of(pod, "waiting").get("reason") in (*_PULL_FAILURES, *_START_FAILURES)
    return stuck or bool(state_of(pod, "terminated")) or pod["status"]["phase"] == "Failed"


def of_pod(pod: Body, last_warning: str, timeout_s: int) -> Finding:
    status, waiting, ended = pod["status"], state_of(pod, "waiting"), state_of(pod, "terminated")
    if not pod["spec"].get("nodeName"):
        return _unbound(pod, timeout_s)
    if waiting.get("reason") in _PULL_FAILURES:
        return error(f"The node cannot pull the image: {_words(waiting)}", _IMAGE_FIX)
    if waiting.get("reason") in _START_FAILURES or ended.get("reason") == "StartError":
        words = _words(waiting or ended)
        return error(f"The container cannot start: {words}", _start_fix(words))
    if status.get("reason") == "UnexpectedAdmissionError":
        fix = f"The agent was down or refused it. Read its log: {AGENT_LOG}"
        return error(f"The kubelet rejected the pod: {_words(status)}", fix)
    if status.get("reason") not in (None, "DeadlineExceeded"):
        fix = "Free what the node lacks, and try again."
        return error(f"The kubelet failed the pod: {_words(status)}", fix)
    if ended and not status.get("reason"):
        return _crashed(ended)
    if state_of(pod, "running") or ended.get("startedAt"):
        fix = f"See whether nvidia-smi hangs on the node, and reboot it if so. {_PATIENCE_FIX}"
        return error(f"The pod started, but did not finish within {timeout_s} s.", fix)
    if last_warning:
        return error(f"The container cannot start: {last_warning}", _start_fix(last_warning))
    fix = f"See that the node is Ready, and read its kubelet's log. {_PATIENCE_FIX}"
    return error(f"The pod did not start within {timeout_s} s.", fix)


def _unbound(pod: Body, timeout_s: int) -> Finding:
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and (why := condition.get("message")):
            fix = (
                "The probe evicts nobody, so it needs a node that is ready and has room. "
                "vgpu status NODE shows who holds it, and vgpu doctor why a node is not ready."
            )
            return error(f"The pod stayed Pending: {why}", fix)
    fix = f"See that an operator leads, with vgpu doctor, and read its log: {OPERATOR_LOG}"
    return error(f"No operator placed the pod within {timeout_s} s.", fix)


def _start_fix(words: str) -> str:
    fixes = {
        "CDI": "Make the node's CDI spec again with nvidia-ctk cdi generate, or set the chart's "
        "agent.cdi=never and its runtimeClassName.",
        "no runtime for": _CLASS_FIX,
        "runtime handler": _CLASS_FIX,
        "nvidia-container": "See that nvidia-smi works on the node. After a change of the driver, "
        "reboot it.",
        "runAsNonRoot": "Build the image from our Dockerfile, whose user is not root.",
    }
    usual = f"Read the logs of the node's container runtime, and of the agent: {AGENT_LOG}"
    return next((fix for cause, fix in fixes.items() if cause in words), usual)


def _crashed(ended: Body) -> Finding:
    """Explains a container that ended without a report. Its message is the end of its log."""
    log = " ".join(ended.get("message", "").split())
    if "libcuda.so" in log or "libnvidia-ml.so" in log:
        fix = RUNTIME_FIX
    elif "No such command" in log or "No such option" in log or not ended.get("exitCode"):
        fix = "Use the vgpu command of the same version as the installed image."
    else:
        fix = (
            "If the log names HAMi-core, see that the chart's preload.image suits the node's "
            "driver. Otherwise look for an XID or an OOM kill in the node's dmesg."
        )
    how = f"status {ended.get('exitCode', 0)} ({ended.get('reason', 'no reason')})"
    return error(f"The pod ended with {how} and no report. {log[-600:]}".strip(), fix)


def _words(state: Body) -> str:
    return ": ".join(filter(None, (state.get("reason"), state.get("message"))))
