#!/bin/sh
# Puts into .venv what the tests need and the dev extra cannot hold. It needs no root.
set -eu
cd "$(dirname "$0")/../.."

# Only its field tables are read. Its dependencies would move the pinned psutil.
.venv/bin/pip install --quiet --upgrade --no-deps --constraint constraints.txt \
    --target .venv/kserve kserve

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Package lists of its own, since the system's may be missing or stale.
own_apt() {
    apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch" \
        -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)" "$@"
}

# The package of that name and its missing libraries, with a launcher for the program at $2.
from_debian() {
    command -v "$1" >/dev/null && return
    command -v apt-get >/dev/null || { echo "Put $1 on PATH." >&2; exit 1; }
    mkdir -p "$scratch/lists/partial" "$scratch/archives/partial"
    [ -e "$scratch/updated" ] || { own_apt update && touch "$scratch/updated"; }
    own_apt install --download-only --reinstall --no-install-recommends "$1"
    for package in "$scratch"/archives/*.deb; do
        dpkg --extract "$package" ".venv/$1"
        rm "$package"
    done
    cat >".venv/bin/$1" <<END
#!/bin/sh
root=\$(dirname "\$0")/../$1
libraries=lib/\$(uname -m)-linux-gnu
export LD_LIBRARY_PATH=\$root/usr/\$libraries:\$root/\$libraries:\$root/usr/\$libraries/pulseaudio
exec "\$root/$2" "\$@"
END
    chmod +x ".venv/bin/$1"
}

from_debian haproxy usr/sbin/haproxy
from_debian chromium usr/lib/chromium/chromium

# An S3 server. Debian has none.
if command -v minio >/dev/null; then
    [ -e .venv/bin/minio ] || ln -s "$(command -v minio)" .venv/bin/minio
elif [ ! -e .venv/bin/minio ]; then
    command -v micromamba >/dev/null || { echo "Put minio or micromamba on PATH." >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$PWD/.venv/minio" --channel conda-forge minio-server
    ln -s ../minio/bin/minio .venv/bin/minio
fi
