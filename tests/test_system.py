"""Other systems than Linux, as far as taking away what they lack can stand in for them."""

import pytest
from helpers import run_script

LACKING = {
    "darwin": "os.sched_getaffinity, fcntl.F_SETSIG",
    "win32": (
        "os.sched_getaffinity, os.sysconf, os.register_at_fork, os.getuid, os.killpg, os.nice, "
        "mmap.MAP_PRIVATE, signal.SIGKILL, signal.SIGPIPE, fcntl.lockf"
    ),
}


@pytest.mark.parametrize("platform", LACKING)
def test_the_device_interprets_with_one_warning(platform):
    done = run_script(
        f"""
        import fcntl, mmap, os, signal, sys, sysconfig, torch

        sysconfig.get_paths()
        torch.optim.AdamW([torch.ones(1)])
        del {LACKING[platform]}
        sys.platform = {platform!r}
        sys.modules["fcntl"] = None if sys.platform == "win32" else fcntl
        import torch_lazy

        model = torch.nn.Linear(2, 2).to("lazy")
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.ones(2, device="lazy")).sum().backward()
            optimizer.step()
            torch_lazy.mark_step()
            torch_lazy.wait_compiles()
        torch.lazy.empty_cache()
        print(model.bias.grad.tolist(), torch_lazy.explain().verdict)
        """
    )
    assert done.stdout.startswith("[3.0, 3.0] torch_lazy is interpreting")
    assert done.stderr.count("Warning") == done.stderr.count(f"untested on {platform}") == 1
