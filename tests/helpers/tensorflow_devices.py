"""A pytest plugin that splits TensorFlow's CPU into two logical devices, before TensorFlow runs any operation."""

import sys


def split_cpu():
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    if not tf.config.get_logical_device_configuration(cpu):
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration() for _ in range(2)])


def pytest_collection_finish():
    if "tensorflow" in sys.modules:
        split_cpu()
