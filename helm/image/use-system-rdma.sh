#!/bin/sh
# Makes NIXL's UCX use the system's rdma-core.
#
# The wheel has a renamed copy of libibverbs, and of one provider, mlx5. The system's providers
# register with the system's libibverbs, so UCX would never see their devices. This replaces the
# wheel's copies with links to the system's.
#
# Usage: use-system-rdma.sh [WHEEL_LIBRARIES [SYSTEM_LIBRARIES]]
set -eu

wheel=${1:-$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nixl_cu13.libs}
system=${2:-/usr/lib/$(uname -m)-linux-gnu}

for name in libibverbs libmlx5; do
    # Either line fails if its file is missing.
    copy=$(ls "$wheel/$name"-*.so.*)
    library=$(ls "$system/$name.so.1")
    ln -sf "$library" "$copy"
done

# UCX skips a module that does not load, and would then use TCP with no warning.
for module in ib ib_mlx5 ib_efa; do
    links=$(ldd -r "$wheel/ucx/libuct_$module.so.0.0.0" 2>&1)
    if echo "$links" | grep -E 'not found|undefined symbol'; then
        echo "UCX's $module module does not load with the rdma-core in $system" >&2
        exit 1
    fi
done
