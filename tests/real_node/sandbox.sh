#!/usr/bin/env bash
# Usage: sandbox.sh ADDRESS/PREFIX CGROUP...
# Holds a machine's worth of namespaces until stdin closes, which also happens when pytest is
# killed. The kernel then ends every process in them, and their mounts and networks go too.
set -euo pipefail

outside() {
    local address=$1
    shift
    cgroups=("$@")
    trap remove_cgroups EXIT
    for cgroup in "${cgroups[@]}"; do
        make_cgroup "$cgroup"
        make_cgroup "$cgroup/system"
        # By default the whole node would get as much CPU as one process beside it.
        if [[ -f $cgroup/cpu.shares ]]; then echo 8192 >"$cgroup/cpu.shares"; fi
        if [[ -f $cgroup/cpu.weight ]]; then echo 800 >"$cgroup/cpu.weight"; fi
    done
    (
        for cgroup in "${cgroups[@]}"; do echo 0 >"$cgroup/cgroup.procs"; done
        exec unshare --cgroup --ipc --mount --net --pid --uts --fork --kill-child --mount-proc \
            bash "$0" --inside "$address"
    )
}

make_cgroup() {
    mkdir "$1"
    # On cgroup v1, a new cpuset has no CPUs and takes no process.
    for file in cpuset.cpus cpuset.mems; do
        if [[ -f $1/tasks && -f $1/$file ]]; then cat "$1/../$file" >"$1/$file"; fi
    done
}

remove_cgroups() {
    for cgroup in "${cgroups[@]}"; do
        for _ in {1..100}; do
            if [[ ! -d $cgroup ]] || find "$cgroup" -depth -type d -delete; then break; fi
            sleep 0.1
        done
    done
}

inside() {
    mount_sys
    for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
    make_home_ours
    fake_kernel_settings
    mount --make-rshared /

    echo sandbox >/proc/sys/kernel/hostname
    ip link set lo up
    ip link add bridge0 address 02:00:00:00:00:01 type bridge
    ip address add "$1" dev bridge0
    ip link set bridge0 up
    ip route add default dev bridge0  # Services need a route, though it leads nowhere.

    echo ready
    cat  # Meanwhile bash, as process 1, reaps orphans.
}

# Afresh, so that it shows this network, and our cgroups as the roots.
mount_sys() {
    local hierarchies
    hierarchies=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
    mount -t sysfs sysfs /sys
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while read -r target type options; do
        mkdir -p "$target"
        mount -t "$type" -o "$options" "$type" "$target"
    done <<<"$hierarchies"
}

# GKE keeps its driver under /home. The users' folders stay, as our programs may be in one.
make_home_ours() {
    mkdir /run/home
    mount -t tmpfs -o mode=755 tmpfs /run/home
    for folder in /home/*; do
        if [[ -d $folder && $folder != /home/kubernetes ]]; then
            mkdir "/run$folder"
            mount --rbind "$folder" "/run$folder"
        fi
    done
    mount --move /run/home /home
}

# The kubelet insists on these, and no namespace keeps them from the host.
fake_kernel_settings() {
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p /run)
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
}

if [[ $1 == --inside ]]; then inside "$2"; else outside "$@"; fi
