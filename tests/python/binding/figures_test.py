import unittest

import numpy as np
import spikefit
from support import CLASSES, SMALL, batch, small_net


class Figures(unittest.TestCase):
    def test_agree_with_the_outputs_that_they_count(self):
        net = small_net(activity=True, output_layer="spikes")
        figures, matrix, spikes = net.figures(confusion=True), np.zeros((CLASSES, CLASSES)), []
        for seed, samples in enumerate((5, 2)):
            inputs, labels = batch(seed, samples)
            result = net.evaluate(9 * inputs, labels, figures=figures)
            np.add.at(matrix, (labels, result.classes), 1)
            spikes.append(result.outputs)
        found, spikes = figures.finish(), np.concatenate(spikes).astype(float)
        np.testing.assert_array_equal(found.confusion, matrix)
        np.testing.assert_allclose(found.class_accuracy, matrix.diagonal() / matrix.sum(axis=1))
        self.assertEqual((found.samples, found.top5_accuracy, found.mean_iou), (7, 1, None))
        self.assertGreater(spikes.mean(), 0)
        self.assertAlmostEqual(found.firing_rates["spikes"], spikes.mean())
        self.assertAlmostEqual(found.operations["fc"].synops, spikes.sum() * CLASSES / 7)
        self.assertEqual(found.macs, SMALL["timesteps"] * 4 * 4 * 4 * 2 * 3 * 3)
        with self.assertRaisesRegex(spikefit.InvalidInput, "finished"):
            net.evaluate(*batch(), figures=figures)
        with self.assertRaisesRegex(spikefit.InvalidInput, "another net's"):
            small_net().evaluate(*batch(), figures=net.figures())

    def test_masks_take_the_place_of_labels(self):
        layers = {"layers": SMALL["layers"][:3]}
        inputs, masks = batch()[0], np.random.default_rng(0).integers(-1, 4, (5, 4, 4))
        net = small_net(layers | {"loss.ignore_index": -1})
        figures = net.figures()
        result = net.evaluate(9 * inputs, masks, figures=figures)
        counted = masks >= 0
        self.assertEqual(result.answers, counted.sum())
        self.assertEqual(result.correct, (result.classes == masks).sum())
        both = [((masks == c) & (result.classes == c)).sum() for c in range(4)]
        either = [(((masks == c) | (result.classes == c)) & counted).sum() for c in range(4)]
        self.assertAlmostEqual(figures.finish().mean_iou, np.mean(np.divide(both, either)))
        self.assertEqual(net.train(inputs, np.full_like(masks, -1)).loss, 0)
        with self.assertRaisesRegex(spikefit.InvalidInput, "value 9.* ignores only -1") as raised:
            net.train(inputs, np.full_like(masks, 9))
        self.assertNotIn("set loss.ignore_index", str(raised.exception))
        with self.assertRaisesRegex(spikefit.InvalidInput, "set loss.ignore_index"):
            small_net(layers, masks=True).train(inputs, masks)
        with self.assertRaisesRegex(spikefit.InvalidInput, r"Plan\(masks=True\)"):
            small_net(layers).train(inputs, masks)

    def test_lines_tokens_and_recurrent_maps_are_counted(self):
        feedback = {"of": "s", "type": "conv1d", "kernel_size": 3, "padding": "same", "groups": 2}
        neuron = {
            "type": "neuron",
            "name": "lif",
            "state": {"v": 0, "s": 0},
            "recurrent": {"r": feedback, "q": {"of": "s"}},
            "step": ["v = 0.5 * v + x + r + q - s", "s = spike(v - 0.25)"],
            "output": "s",
        }
        line = {"type": "conv1d", "name": "line", "out_channels": 4, "kernel_size": 3}
        tokens = {"type": "linear", "name": "tokens", "out_features": 5}
        lengths = np.array([3, 1, 2, 3, 2])
        alive = (np.arange(3) < lengths[:, None])[..., None, None]
        events = (np.random.default_rng(0).random((5, 3, 2, 6)) < 0.5).astype(np.float32)
        # With the second, all the steps are taken at once.
        for later in ([], [{"type": "mix_steps"}]):
            layers = [line, neuron, tokens, *later, *SMALL["layers"][3:]]
            model = {"input": {"shape": [2, 6], "encoding": "sequence"}, "layers": layers}
            net = small_net(model, activity=True, output_layer="lif")
            figures = net.figures()
            result = net.evaluate(events, batch()[1], lengths=lengths, figures=figures)
            found, spikes = figures.finish(), np.where(alive, result.outputs, 0).astype(float)
            fed_back = spikes[:, :-1] * alive[:, 1:]
            self.assertGreater(fed_back.sum(), 0)
            self.assertAlmostEqual(found.firing_rates["lif"], spikes.sum() / lengths.sum() / 16)
            for name, met in (
                ("line", events * alive * [1, 2, 3, 3, 2, 1] * 4),
                ("lif", fed_back * (np.array([2, 3, 3, 2]) * 2 + 4)),
                ("tokens", spikes * 5),
            ):
                self.assertAlmostEqual(found.operations[name].synops, met.sum() / 5, msg=name)
