import pytest
import torch

from picp_fast.ops import memory, native

LIKE = torch.ones(1)
MIB = 1 << 18  # in floats


@pytest.fixture(autouse=True)
def _empty_pool():
    memory.release_memory()


def test_memory_is_reused_only_when_every_view_is_gone():
    first = memory.empty((4, MIB), LIKE)
    address, row = first.data_ptr(), first[1].fill_(7).numpy()
    del first
    second = memory.empty((4, MIB), LIKE).zero_()
    assert (row == 7).all()
    del row
    assert memory.empty((4, MIB), LIKE).data_ptr() == address != second.data_ptr()


def test_changing_sizes_do_not_pile_up():
    held = [native.pool().lend(size << 20) for size in range(100, 4100, 100)]  # untouched, and so free
    del held
    assert 0 < native.pool().release() <= 2 << 30
    for size in range(1, 1000):
        native.pool().lend(size << 20)
    assert 0 < native.pool().release() <= (1000 + 512) << 20
    assert native.pool().release() == 0


def test_a_block_serves_tensors_of_about_its_size():
    address = memory.empty((10, MIB), LIKE).data_ptr()
    assert [memory.empty((rows, MIB), LIKE).data_ptr() for rows in (14, 16, 12)] == [address] * 3
    assert memory.empty((4, MIB), LIKE).data_ptr() != address


def test_blocks_that_are_too_large_count_against_the_limit():
    large = [native.pool().lend(60 << 20) for _ in range(64)]
    del large
    small = [native.pool().lend(30 << 20) for _ in range(128)]
    del small[32:]
    native.pool().release()
    del small  # the first that were lent, and so all that took a large block
    assert 32 * 30 << 20 < native.pool().release() <= (32 * 30 + 512) << 20


def test_a_tensor_holds_only_its_own_elements():
    """Or torch.save would write out whatever an earlier tensor left behind them."""
    tensor = memory.empty((3, MIB + 1), LIKE)
    assert tensor.untyped_storage().nbytes() == tensor.nbytes


def test_too_large_a_tensor_is_a_python_error():
    with pytest.raises(MemoryError, match="cannot allocate"):
        memory.empty((1 << 55,), LIKE)
