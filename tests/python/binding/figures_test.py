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
        with self.assertRaisesRegex(spikefit.InvalidInput, "set loss.ignore_index"):
            small_net(layers, masks=True).train(inputs, masks)
        with self.assertRaisesRegex(spikefit.InvalidInput, r"Plan\(masks=True\)"):
            small_net(layers).train(inputs, masks)
