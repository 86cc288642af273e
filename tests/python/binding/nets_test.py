import gc
import json
import pickle
import tempfile
import unittest
import weakref
from pathlib import Path

import numpy as np
import spikefit
from safetensors.numpy import load_file, save_file
from spikefit import _files
from support import (
    PLAIN_SGD,
    SMALL,
    assert_same,
    batch,
    cross_entropy,
    run,
    small_net,
    small_plan,
    weights,
)


class Nets(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def test_it_trains_as_the_command_does(self):
        images, labels = batch(samples=15)
        data, model, out = (self.folder / name for name in ["data.safetensors", "m.json", "run"])
        save_file({"inputs": images, "labels": labels}, data)
        model.write_text(json.dumps(SMALL))
        flags = [
            "--batch",
            "5",
            "--threads",
            "1",
            "--seed",
            "1",
            "--steps",
            "3",
            "--no-shuffle",
            "--device",
            "cpu",
        ]
        done = run(_files.program("spikefit"), "train", model, "--data", data, "--out", out, *flags)
        self.assertEqual(done.returncode, 0, done.stderr)
        net = small_net()
        for at in range(0, 15, 5):
            net.train(images[at : at + 5], labels[at : at + 5])
        trained = load_file(out / "model.safetensors")
        assert_same(weights(net), {name: trained[name] for name in weights(net)})

    def test_a_result_agrees_with_its_outputs(self):
        images, labels = batch(samples=4)
        result = small_net(outputs=True).evaluate(images, labels)
        self.assertAlmostEqual(result.loss, cross_entropy(result.outputs, labels, 4)[0], 5)
        np.testing.assert_array_equal(result.classes, result.outputs.mean(axis=1).argmax(axis=1))
        self.assertEqual((result.samples, result.correct), (4, (result.classes == labels).sum()))

    def test_observing_gives_the_gradients_norm(self):
        net = small_net(PLAIN_SGD)
        before = net.read("conv.weight")
        result = net.train(*batch(), observe=True)
        moved = np.linalg.norm(net.read("conv.weight") - before)
        self.assertAlmostEqual(result.gradient_norms[0], moved / 0.5, 5)
        self.assertTrue(0 < result.firing_rates[2] < 1)
        net.set_learning_rate(0)
        before = net.read("conv.weight")
        net.train(*batch())
        np.testing.assert_array_equal(net.read("conv.weight"), before)

    def test_targets_may_be_given_for_each_step(self):
        net = small_net({"loss": {"type": "mse", "over_time": "each"}}, outputs=True)
        for shape in [(5, 1, 3), (5, 3, 3)]:
            targets = np.random.default_rng(0).random(shape, np.float32)
            result = net.evaluate(batch()[0], targets=targets.squeeze())
            self.assertAlmostEqual(result.loss, ((result.outputs - targets) ** 2).mean(), 5)

    def test_a_stream_gives_a_step_at_a_time(self):
        images, _ = batch()
        images *= 4
        whole = small_net(outputs=True).evaluate(images).outputs
        net = small_net(streaming=True)
        for _ in range(2):
            steps = [net.evaluate(images).outputs for _ in range(3)]
            np.testing.assert_allclose(np.concatenate(steps, axis=1), whole, atol=1e-6)
            net.reset()
        self.assertFalse(np.allclose(whole[:, 0], whole[:, 1]))

    def test_weights_go_through_a_file(self):
        net, other = small_net(), small_net()
        net.train(*batch())
        net.save(self.folder / "w.safetensors", classes=["a", "b", "ç"])
        self.assertIsNone(other.classes)
        other.load(self.folder / "w.safetensors")
        assert_same(weights(other), weights(net))
        self.assertEqual(other.classes, ("a", "b", "ç"))
        with self.assertRaises(OSError):
            net.save(self.folder / "no" / "w.safetensors")

    def test_a_partial_load_warns_of_what_it_left(self):
        small_net().save(self.folder / "w.safetensors")
        net = small_net({"layers.fc.out_features": 7})
        with self.assertWarnsRegex(UserWarning, "fc.weight"):
            net.load(self.folder / "w.safetensors", partial=True)

    def test_training_goes_on_from_a_checkpoint(self):
        net, other = small_net(), small_net()
        net.train(*batch(0))
        net.checkpoint(self.folder / "c", state='{"epoch": 3}')
        self.assertEqual(other.restore(self.folder / "c"), '{"epoch": 3}')
        self.assertEqual(other.train(*batch(1)).loss, net.train(*batch(1)).loss)
        assert_same(weights(other), weights(net))

    def test_a_checkpoint_serves_any_dtype_of_the_input(self):
        dtypes = [{}, {"input.dtype": "bits"}, {"input.dtype": "float32"}]
        nets = [small_net({"input.encoding": "sequence"} | dtype) for dtype in dtypes]
        for saved in nets:
            saved.checkpoint(self.folder / "c", state="kept")
            self.assertEqual([net.restore(self.folder / "c") for net in nets], ["kept"] * 3)
        with self.assertRaisesRegex(spikefit.InvalidInput, '"input" has changed'):
            small_net().restore(self.folder / "c")

    def test_tensors_are_written_by_name(self):
        net = small_net()
        values = np.arange(72, dtype=np.float32).reshape(4, 2, 3, 3)
        net.write("conv.weight", values)
        np.testing.assert_array_equal(net.read("conv.weight"), values)
        with self.assertRaisesRegex(spikefit.InvalidInput, r"must have \[4, 2, 3, 3\]"):
            net.write("conv.weight", values.reshape(2, 4, 3, 3))
        with self.assertRaisesRegex(spikefit.InvalidInput, "did you mean 'conv.weight'"):
            net.read("conv.weights")


class Lifetimes(unittest.TestCase):
    def test_what_a_net_needs_lives_as_long_as_it_does(self):
        plan = small_plan(step="split")
        room = np.zeros(plan.arena_bytes + 256, np.uint8)
        net = spikefit.Net(plan, arena=room[-room.ctypes.data % 256 :])
        forward = net.forward(batch()[0])
        self.assertTrue(room.any())
        watched = [weakref.ref(each) for each in [room, plan._report, plan.source._handle]]
        del room, plan, net
        gc.collect()
        self.assertEqual([each() is None for each in watched], [False] * 3)
        self.assertTrue(forward.backward(forward.outputs))
        del forward
        self.assertEqual([each() is None for each in watched], [True] * 3)

    def test_a_callback_that_refers_to_its_net_is_no_leak(self):
        def make():
            net = spikefit.Net(small_plan(), on_progress=lambda _: net.cancel())
            return weakref.ref(net)

        watched = make()
        gc.collect()
        self.assertIsNone(watched())

    def test_a_closed_net_refuses_work(self):
        with small_net() as net:
            self.assertRaisesRegex(TypeError, "checkpoint", pickle.dumps, net)
        net.close()
        net.cancel()
        with self.assertRaisesRegex(spikefit.InvalidInput, "closed"):
            net.train(*batch())
