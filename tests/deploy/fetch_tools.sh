#!/bin/sh
# Puts into .venv what these tests need and the dev extra cannot hold. It needs no root.
set -eu
cd "$(dirname "$0")/../.."

# Only its field tables are read. Its dependencies would move the pinned psutil.
.venv/bin/pip install --quiet --upgrade --no-deps --constraint constraints.txt \
    --target .venv/kserve kserve

command -v haproxy >/dev/null && exit
command -v apt-get >/dev/null || { echo "Put HAProxy 2.6 or later on PATH." >&2; exit 1; }

# Package lists of its own, since the system's may be missing or stale.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch/lists/partial" "$scratch/archives/partial"
own_apt() {
    apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch" \
        -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)" "$@"
}
own_apt update
own_apt install --download-only --reinstall --no-install-recommends haproxy
for package in "$scratch"/archives/*.deb; do
    dpkg --extract "$package" .venv/haproxy
done

cat >.venv/bin/haproxy <<'END'
#!/bin/sh
root=$(dirname "$0")/../haproxy
libraries=lib/$(uname -m)-linux-gnu
LD_LIBRARY_PATH=$root/usr/$libraries:$root/$libraries exec "$root/usr/sbin/haproxy" "$@"
END
chmod +x .venv/bin/haproxy
.venv/bin/haproxy -v
