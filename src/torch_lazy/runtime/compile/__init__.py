"""When a graph is compiled, and where: the policy, the queue and its jobs."""
