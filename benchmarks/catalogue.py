"""All workloads by name, and the groups in which they are reported."""

from pretrained import CHECKPOINTED, PRETRAINED, QUICK_PRETRAINED
from random_weights import RANDOM_WEIGHTS
from workloads import ELEMENTWISE, SMALL_NETWORKS, TOWERS

GROUPS = {"pretrained": PRETRAINED, "small": SMALL_NETWORKS, "elementwise": ELEMENTWISE}
MEMORY_ONLY = TOWERS | CHECKPOINTED
WORKLOADS = PRETRAINED | SMALL_NETWORKS | ELEMENTWISE | MEMORY_ONLY | QUICK_PRETRAINED
WORKLOADS |= RANDOM_WEIGHTS
