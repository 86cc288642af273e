import ctypes
import gc
import unittest
import weakref

import numpy as np
import spikefit
from spikefit import _dlpack
from spikefit._arrays import Borrower
from support import batch, small_net


class Foreign:
    """Any library's array: it has DLPack's two methods and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **arguments):
        return self.array.__dlpack__(**arguments)


class Old(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class OnGpu(Foreign):
    """Claims to be on a GPU, which is harmless while nothing reads it."""

    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, stream=None):
        self.stream = stream
        capsule = self.array.__dlpack__()
        tensor = _dlpack._Tensor.from_address(_dlpack._capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


class Arrays(unittest.TestCase):
    def test_any_dlpack_array_is_used_where_it_lies(self):
        images, labels = batch(samples=7)
        images, labels = images[2:], labels[2:]
        net = small_net(outputs=True)
        expected = net.evaluate(images, labels)
        for kind in [Foreign, Old]:
            self.assertEqual(spikefit.Array(kind(images)).address, images.ctypes.data)
            outputs = np.zeros_like(expected.outputs)
            result = net.evaluate(kind(images), Foreign(labels), outputs=kind(outputs))
            self.assertEqual(result.loss, expected.loss)
            np.testing.assert_array_equal(outputs, expected.outputs)

    def test_narrow_sequences_of_any_kind_give_what_their_floats_do(self):
        events = np.random.default_rng(0).integers(2, size=(5, 3, 2, 6, 6), dtype=np.uint8)
        labels, sequence = batch()[1], {"input.encoding": "sequence", "input.scale": 4}
        expected = small_net(sequence).train(events * np.float32(4), labels).loss
        for dtype in ["uint8", "bits"]:
            for given in [events, events.astype(bool), Foreign(events), spikefit.Array(events)]:
                net = small_net(sequence | {"input.dtype": dtype})
                self.assertAlmostEqual(net.train(given, labels).loss, expected, places=5)
            # It is for the library to say so, since one of several ranks may have none.
            with self.assertRaisesRegex(spikefit.InvalidInput, "no samples"):
                net.train(events[:0], labels[:0])
        with self.assertRaisesRegex(spikefit.InvalidInput, "takes 0 and 1"):
            net.train(2 * events, labels)

    def test_an_address_serves_as_an_array(self):
        images, labels = batch()
        copy = (ctypes.c_float * images.size).from_buffer_copy(images)
        array = spikefit.Array.from_address(ctypes.addressof(copy), images.shape, owner=copy)
        net = small_net()
        self.assertEqual(net.evaluate(array, labels).loss, net.evaluate(images, labels).loss)

    def test_a_view_keeps_its_array_alive_and_then_lets_go(self):
        array = np.zeros(3, np.float32)
        watched, view = weakref.ref(array), spikefit.Array(Foreign(array))
        del array
        gc.collect()
        self.assertIsNotNone(watched())
        del view
        self.assertIsNone(watched())

    def test_layouts_are_told_as_numpy_tells_them(self):
        random = np.random.default_rng(0)
        seen = set()
        for _ in range(400):
            array = np.zeros(random.integers(1, 4, size=4), np.float32)
            array = array.transpose(random.permutation(4))[:, :, :: random.choice([1, 1, 2, -1])]
            dense = array.flags.c_contiguous
            expected = dense, not dense and array.transpose(0, 2, 3, 1).flags.c_contiguous
            seen.add(expected)
            for view in [spikefit.Array(array), spikefit.Array(Foreign(array))]:
                self.assertEqual((view.contiguous, view.channels_last), expected, array.strides)
        self.assertEqual(len(seen), 3)

    def test_a_gpus_array_is_made_ready_for_the_stream(self):
        array = OnGpu(np.zeros(3, np.float32))
        for stream, in_dlpack in [(None, 1), (0, 1), (0x7F00, 0x7F00)]:
            self.assertEqual(
                Borrower("cuda", stream).floats(array, "x", [3]), array.array.ctypes.data
            )
            self.assertEqual(array.stream, in_dlpack)
        with self.assertRaisesRegex(spikefit.InvalidInput, "x is on cuda:1, and must be on cuda:0"):
            Borrower("cuda:0").view(array, "x")

    def test_wrong_arrays_are_refused_in_words(self):
        images, labels = batch()
        net = small_net(outputs=True)
        frozen = np.zeros((5, 3, 3), np.float32)
        frozen.flags.writeable = False
        odd = np.frombuffer(bytes(images.nbytes + 1), np.float32, offset=1).reshape(images.shape)
        for changes, words in [
            ({"inputs": images.astype(np.float64)}, "inputs is float64, and must be float32"),
            ({"inputs": Foreign(images.astype(np.uint8))}, "inputs is uint8"),
            ({"inputs": images.astype(">f4")}, "inputs is >f4"),
            ({"inputs": images[0]}, r"shape \[2, 6, 6\], and must have \[samples, 2, 6, 6\]"),
            ({"inputs": images.swapaxes(2, 3)}, "not contiguous"),
            ({"inputs": Foreign(images.swapaxes(2, 3))}, "not contiguous"),
            ({"inputs": np.broadcast_to(images[:1], images.shape)}, "not contiguous"),
            ({"inputs": odd}, "not aligned"),
            ({"inputs": images.tolist()}, "it is a list"),
            ({"inputs": OnGpu(images)}, "on cuda:1, and must be on cpu.*device_arrays"),
            ({"labels": OnGpu(labels)}, "labels are on cuda:1"),
            ({"labels": labels * 1.0}, "must be integers"),
            ({"labels": labels[:4]}, r"must have \[5\]"),
            ({"labels": labels + 2**32}, "out of range"),
            ({"labels": labels + 3}, "label"),
            ({"outputs": frozen}, "read-only"),
            (dict(zip(["inputs", "labels"], batch(samples=6), strict=True)), "6"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(spikefit.InvalidInput, words):
                net.train(**{"inputs": images, "labels": labels} | changes)
        self.assertEqual(net.steps, 0)
