"""What can be known of a step on a GPU from its trace. replicas/second_device.py does the same for
two replicas.
"""

import audit
import pytest
import tensorflow as tf

pytestmark = [
    pytest.mark.skipif(
        not tf.test.is_built_with_cuda(), reason="this TensorFlow lists no GPU kernels"
    ),
    pytest.mark.filterwarnings("ignore:.*touches all"),
]


@pytest.mark.grid
@pytest.mark.parametrize("case", audit.ALGORITHMS + audit.OPTIONS, ids=str)
def test_every_operation_has_a_gpu_kernel_and_the_host_seldom_waits(case):
    with audit.as_on_a_gpu():
        step = audit.Step(*case.build(layers=3))
    assert step.without_kernel() == set()
    assert len(step.waits()) <= case.waits[0]


def test_the_audit_sees_a_missing_kernel_and_each_kind_of_wait():
    class Careless:
        def apply(self, grads, variables):
            kernel, bias, table = grads
            tf.pad(table.indices, [[0, 1]], constant_values=-1)
            tf.raw_ops.Assert(condition=bias[0] > 0, data=["bias"])
            tf.function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x), jit_compile=True)(
                kernel[0, 0]
            )
            tf.while_loop(lambda x: x > 0, lambda x: [x - 1], [bias[1]])
            tf.unique(table.indices)
            # The host knows sizes.
            tf.while_loop(lambda i: i < tf.size(table.indices), lambda i: [i + 1], [0])

    step = audit.Step(Careless(), audit.Case("SGD").build(layers=1)[1])
    assert "PadV2" in {each[1] for each in step.without_kernel()}
    assert len(step.waits()) == 4
