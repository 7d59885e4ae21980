#!/bin/sh
# Makes the user, the home and the settings that operators' images expect, in the root file system $1.
set -eu
root=$1

mkdir -p "$root/etc/ansible" "$root/opt/ansible/.ansible/tmp"
printf '[defaults]\nroles_path = /opt/ansible/roles\n' >"$root/etc/ansible/ansible.cfg"
echo 'localhost ansible_connection=local' >"$root/etc/ansible/hosts"
echo 'ansible:x:1001:0:ansible:/opt/ansible:/sbin/nologin' >>"$root/etc/passwd"
# OpenShift runs a container as some other user of group 0.
chown -R 1001:0 "$root/opt/ansible"
chmod -R ug+rwx "$root/opt/ansible"
ln -s /opt/python/bin/tini "$root/tini"
