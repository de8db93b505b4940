"""Places that users ask for and that have no provider: why not, and what to use."""

_REASONS = {
    "aks": (
        "AKS is Kubernetes. Run `az aks get-credentials`, then `%fabric handoff kubernetes --context NAME` "
        "with the cluster's kubectl context."
    ),
    "firecracker": (
        "Firecracker runs a VM but has no way to start a process in it. Run sshd in your VM and use "
        "`%fabric handoff ssh://USER@HOST`."
    ),
    "islo": (
        "its SDK gives a process no stdin. Run `islo ssh --setup`, then "
        "`%fabric handoff ssh://islo@NAME.islo`."
    ),
    "azure-container-apps": (
        "its Python SDK can't stream to a process. Use `kubernetes` with an AKS context, `ssh://` to an "
        "Azure VM, or a plugin."
    ),
    "azure-container-instances": (
        "its exec offers only a terminal, which garbles bytes. Run sshd in the image and use "
        "`%fabric handoff ssh://USER@HOST`."
    ),
    "cloudflare": (
        "its sandboxes are reached only through a Worker that you deploy. Write a plugin for your Worker, "
        "or use `command --exec` with a program that relays stdin and stdout."
    ),
    "databricks-sql": (
        "a SQL warehouse runs statements, not processes. Use the library databricks-sql-connector inside "
        "any kernel, or `command --exec 'databricks sandbox ssh ID --'`."
    ),
    "mirage": (
        "Mirage is a virtual filesystem with no processes to run a kernel in. Use it as a library inside "
        "the kernel: `%pip install mirage-ai`."
    ),
    "virtual": (
        "an in-memory filesystem has no processes to run a kernel in. For an isolated sandbox that needs "
        "no account, use `local`."
    ),
    "empty": (
        "a kernel needs a filesystem and a process. For a sandbox with nothing in it, open the notebook in "
        "an empty folder and use `local --network false`."
    ),
}

ANSWERS = {name: f"There is no provider '{name}': {reason}" for name, reason in _REASONS.items()}
