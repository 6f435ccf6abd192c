"""Lets containers use the state folder's files where SELinux is on.

The kubelet relabels neither a hostPath volume nor what a device plugin mounts.
"""

import logging
import os
from pathlib import Path

from vgpu_agent.host import Host

log = logging.getLogger(__name__)

_SHARED_BY_CONTAINERS = b"system_u:object_r:container_file_t:s0"
# No deeper: below these, tenants make the files, and could lead us elsewhere with a link.
_OUR_FILES = ("*", "libraries/*", "containers/*", "containers/*/*")


def label(state_dir: Path, host: Host) -> None:
    """Files that are made later get the type of their folder."""
    if not host.path("/sys/fs/selinux/enforce").exists():
        return
    try:
        for path in state_dir, *(path for ours in _OUR_FILES for path in state_dir.glob(ours)):
            os.setxattr(path, "security.selinux", _SHARED_BY_CONTAINERS, follow_symlinks=False)
    except OSError as error:
        log.error("%s; on the node, run: chcon -R -t container_file_t %s", error, state_dir)
