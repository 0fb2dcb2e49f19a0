"""Every reference workload by name, with what its caller donates and its hand-picked peers."""

from benchmarks.workloads import attention, chains, everyday, products, steps, writes

SUBJECTS = {
    "workloads": products.WORKLOADS,
    "attention": attention.WORKLOADS,
    "chains": chains.WORKLOADS,
    "writes": writes.WORKLOADS,
    "everyday": everyday.WORKLOADS,
    "steps": steps.WORKLOADS,
}
ALL = {name: workload for table in SUBJECTS.values() for name, workload in table.items()}
# The positions of donated arguments. A function returns their new values last, in this order.
DONATED = writes.DONATED | steps.DONATED
# The same programs with the kernels that a JAX user can pick by hand.
PEERS = attention.PEERS | steps.PEERS
