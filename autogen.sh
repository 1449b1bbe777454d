#!/bin/sh
# Generates configure. Needed in a git checkout, not in a release tarball.
set -eu
for tool in autoconf:autoconf automake:automake libtoolize:libtool; do
    command -v "${tool%:*}" >/dev/null || {
        echo "autogen.sh: ${tool%:*} is missing; install the package ${tool#*:}" >&2
        exit 1
    }
done
cd "$(dirname "$0")"
autoreconf --install
