"""All workloads by name, and the groups in which they are reported."""

from pretrained import PRETRAINED, QUICK_PRETRAINED
from workloads import ELEMENTWISE, MEMORY_ONLY, SMALL_NETWORKS

GROUPS = {"pretrained": PRETRAINED, "small": SMALL_NETWORKS, "elementwise": ELEMENTWISE}
WORKLOADS = PRETRAINED | SMALL_NETWORKS | ELEMENTWISE | MEMORY_ONLY | QUICK_PRETRAINED
