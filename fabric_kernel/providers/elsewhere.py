"""Places that users ask for and that have no provider: why not, and what to use."""

_REASONS = {
    "aks": (
        "AKS is Kubernetes. Run `az aks get-credentials`, then `%fabric handoff kubernetes --context NAME` "
        "with the cluster's kubectl context."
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
