"""The native path: C++ that records and interprets as our Python does, and its build.

Imports `config`. `device/native_path.py` decides when it is built and used.
"""

from typing import Any

library: Any = None
"""The extension module, once it is loaded. Results that it made may outlast its use."""

is_on = False
