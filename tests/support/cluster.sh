#!/usr/bin/env bash
# A one-node Kubernetes cluster. cluster.py runs this in the cluster's folder, as process 1 of new
# network, mount and process namespaces. Never run it outside them: its kubelet asks for no login.
set -euo pipefail
[[ $$ == 1 ]] || { echo "cluster.sh must be process 1 of its own namespaces"; exit 1; }
archive=$1 pause_image=$2 cgroup=$3 node=10.99.0.1

retry() {
    for _ in {1..400}; do "$@" && return; sleep 0.3; done
    return 1
}

ip link set lo up
ip addr add $node/32 dev lo
for folder in /run /var/lib /var/log; do mount -t tmpfs none $folder; done
if [[ -n $cgroup ]]; then
    for controller in /sys/fs/cgroup/*/; do mkdir -p "$controller$cgroup"; done
fi
# The kubelet insists on these machine-wide values, so it sees private copies.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    copy=$(mktemp -p .)
    echo "${setting#*=}" > "$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
done

openssl genrsa -out accounts.key 2048
token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" > tokens.csv
cat > kubeconfig << YAML
apiVersion: v1
kind: Config
current-context: test
clusters: [{name: test, cluster: {server: "https://127.0.0.1:6443", certificate-authority: $PWD/pki/apiserver.crt}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
YAML
mkdir cni
cat > cni/pods.conflist << JSON
{"cniVersion": "0.4.0", "name": "pods",
 "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.98.0.0/24"}}]}
JSON
cat > containerd.toml << TOML
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$pause_image"
restrict_oom_score_adj = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni"}
TOML
cat > kubelet.yaml << YAML
kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
address: $node
cgroupRoot: "$cgroup"
oomScoreAdj: 0
maxOpenFiles: 4096
failSwapOn: false
makeIPTablesUtilChains: false
volumePluginDir: $PWD/plugins
resolvConf: ""
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
protectKernelDefaults: true
authentication: {anonymous: {enabled: true}}
authorization: {mode: AlwaysAllow}
YAML

containerd --config containerd.toml &> containerd.log &
etcd --data-dir /var/lib/etcd &> etcd.log &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=pki --bind-address=127.0.0.1 \
    --advertise-address=$node --service-cluster-ip-range=10.97.0.0/24 --token-auth-file=tokens.csv \
    --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP --service-account-issuer=test \
    --service-account-{key,signing-key}-file=accounts.key &> apiserver.log &
retry ctr --namespace k8s.io images import "$archive"
retry kubectl --kubeconfig=kubeconfig get --raw /readyz
common=(--kubeconfig=kubeconfig --leader-elect=false --secure-port=0)
volume_controllers=persistentvolume-binder,pvc-protection,pv-protection
kube-controller-manager "${common[@]}" \
    --controllers=serviceaccount,nodelifecycle,resourcequota,root-ca-cert-publisher,$volume_controllers &> controllers.log &
kube-scheduler "${common[@]}" &> scheduler.log &
kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --node-ip=$node --hostname-override=node &> kubelet.log &

schedulable() {
    [[ $(kubectl --kubeconfig=kubeconfig get node node -o 'jsonpath={.metadata.name}{.spec.taints}') == node ]]
}
retry schedulable
retry kubectl --kubeconfig=kubeconfig get serviceaccount default
touch ready
wait
