#!/bin/sh
# Stands in for calico-ipam. It gives out the addresses listed in `free`, in order, and keeps a
# file for each container that holds one. The test writes the IPAMBlocks to match.
set -eu
cd /var/lib/calico-ipam
cat > last-config
held="held/$CNI_CONTAINERID"
case $CNI_COMMAND in
ADD)
    if [ ! -s free ]; then
        echo '{"cniVersion":"0.3.1","code":999,"msg":"no more free addresses"}'
        exit 1
    fi
    head -n 1 free > "$held"
    sed -i 1d free
    echo "{\"cniVersion\":\"0.3.1\",\"ips\":[{\"version\":\"4\",\"address\":\"$(cat "$held")/32\"}]}"
    ;;
DEL)
    rm -f "$held"
    ;;
esac
