import pytest

from torch_lazy.backends.inductor.cuda.early_results import MIN_LINES_AFTER, with_early_sends

KERNEL = "def triton_add(in_ptr0, out_ptr0, xnumel):\n    pass\n"
READS = ["triton_add.run(buf0, buf9, 1)"] * (MIN_LINES_AFTER + 1)


def lines_before_the_send(lines):
    body = "".join(f"        {each}\n" for each in ("buf0 = empty(())", *lines))
    source = f"{KERNEL}def call(args):\n    with guard(0):\n{body}    return (buf0, )\n"
    written = [each.strip() for each in with_early_sends(source, [0]).splitlines()[5:]]
    return written.index("send_early(0, buf0)") if "send_early(0, buf0)" in written else None


@pytest.mark.parametrize(
    "writes",
    [
        ["triton_add.run(arg0, buf0, 1)"],
        ["extern_kernels.mm(arg0, arg1, out=buf0)"],
        ["aten.index_put_(buf0, [arg0], arg1, True)"],
        ["buf1 = reinterpret_tensor(buf0, (1,), (1,), 0)", "triton_add.run(arg0, buf1, 1)"],
        ["buf1 = buf0", "buf2 = buf1", "triton_add.run(arg0, buf2, 1)"],
    ],
)
def test_a_result_is_sent_after_its_last_write_and_before_its_reads(writes):
    assert lines_before_the_send([*writes, *READS]) == len(writes)
    assert lines_before_the_send([*READS, *writes]) is None
