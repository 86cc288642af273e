import unittest

import numpy as np
import spikefit
from support import PLAIN_SGD, assert_same, batch, cross_entropy, small_net, weights


def channels_last(array):
    if array.ndim != 4:
        return array.copy()
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


class Passes(unittest.TestCase):
    def test_the_callers_loss_trains_as_the_models_own(self):
        whole, split = small_net(), small_net(step="split")
        for seed in range(3):
            images, labels = batch(seed)
            forward = split.forward(images)
            loss, gradient = cross_entropy(forward.outputs[0], labels, 5)
            forward.backward(gradient)
            self.assertAlmostEqual(loss, whole.train(images, labels).loss, 5)
        assert_same(weights(split), weights(whole), 1e-6)

    def test_the_callers_tensors_get_the_gradient_that_sgd_follows(self):
        images, labels = batch()
        whole = small_net(PLAIN_SGD)
        before = weights(whole)
        whole.train(images, labels)
        net = small_net(step="gradients")
        trained = [tensor.trained for tensor in net.model.tensors]
        for stored in [np.copy, channels_last]:
            tensors = [stored(values) for values in before.values()]
            gradients = [
                np.ones_like(t) if has else None for t, has in zip(tensors, trained, strict=True)
            ]
            forward = net.forward(images, tensors=tensors)
            gradient = cross_entropy(forward.outputs[0], labels, 5)[1]
            forward.backward([gradient], gradients=gradients, accumulate=True)
            after = [
                t if g is None else t - 0.5 * (g - 1)
                for t, g in zip(tensors, gradients, strict=True)
            ]
            assert_same(dict(zip(before, after, strict=True)), weights(whole), 1e-6)

    def test_several_outputs_rates_and_the_inputs_gradient(self):
        outputs = ["spikes", {"layer": "fc", "over_time": "mean"}]
        net = small_net(
            {"outputs": outputs} | PLAIN_SGD, step="split", firing_rates=True, input_gradient=True
        )
        net.set_learning_rate(0)
        images, _ = batch()
        forward = net.forward(images, firing_rates=True)
        spikes, scores = forward.outputs
        self.assertEqual((spikes.shape, scores.shape), ((5, 3, 4, 4, 4), (5, 3)))
        self.assertAlmostEqual(forward.firing_rates[2], spikes.mean(), 6)
        by_rate, by_spikes = np.zeros_like(images), np.zeros_like(images)
        rate = np.eye(5, dtype=np.float32)[2]
        forward.backward([None, None], rate_gradients=rate, input_gradient=by_rate)
        mean = np.full_like(spikes, 1 / spikes.size)
        net.forward(images).backward([mean, None], input_gradient=by_spikes)
        self.assertGreater(np.abs(by_rate).max(), 1e-4)
        np.testing.assert_allclose(by_rate, by_spikes, atol=1e-8)

    def test_each_kind_of_plan_names_its_calls(self):
        images, labels = batch()
        self.assertRaisesRegex(spikefit.InvalidInput, 'step="split"', small_net().forward, images)
        split = small_net(step="split")
        self.assertRaisesRegex(spikefit.InvalidInput, "evaluate=True", split.evaluate, images)
        outputs = split.forward(images, evaluate=True).outputs[0]
        self.assertAlmostEqual(
            cross_entropy(outputs, labels, 5)[0], small_net().evaluate(images, labels).loss, 5
        )

    def test_a_stale_pass_is_refused(self):
        net = small_net(step="split")
        images, _ = batch()
        for spoil in [
            lambda _: net.forward(images),
            lambda _: net.forward(images, evaluate=True),
            lambda _: net.write("fc.bias", np.zeros(3, np.float32)),
            lambda forward: forward.backward(forward.outputs),
            lambda _: net.close(),
        ]:
            forward = net.forward(images)
            self.assertFalse(forward.stale)
            spoil(forward)
            self.assertRaises(spikefit.StalePass, forward.backward, forward.outputs)

    def test_mistakes_are_named_and_the_pass_survives_them(self):
        net = small_net(step="gradients")
        images, _ = batch()
        tensors = [channels_last(values) for values in weights(small_net()).values()]
        with self.assertRaisesRegex(spikefit.InvalidInput, "tensors"):
            net.forward(images)
        with self.assertRaisesRegex(spikefit.InvalidInput, "one item for each of the 7 tensors"):
            net.forward(images, tensors=tensors[1:])
        forward = net.forward(images, tensors=tensors)
        gradients = [np.zeros(tensors[0].shape, np.float32)] + [None] * 6
        with self.assertRaisesRegex(
            spikefit.InvalidInput, "conv.weight must be stored channels-last"
        ):
            forward.backward(forward.outputs, gradients=gradients)
        with self.assertRaisesRegex(spikefit.InvalidInput, r"output_gradients\[0\] has shape"):
            forward.backward(forward.outputs[0][:4])
        gradients[0] = channels_last(gradients[0])
        forward.backward(forward.outputs, gradients=gradients)
        self.assertTrue(gradients[0].any())
