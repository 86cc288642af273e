import copy
import json
import pickle
import tempfile
import unittest
from pathlib import Path

import numpy as np
import spikefit
from support import ROOT, SMALL


class Models(unittest.TestCase):
    def test_every_installed_model_opens_by_name(self):
        names = sorted(path.stem for path in (ROOT / "tools/models").glob("*.json"))
        self.assertEqual(list(spikefit.installed_models()), names)
        for name in names:
            self.assertGreater(spikefit.Model(name).parameters, 0)

    def test_it_describes_itself(self):
        model = spikefit.Model(SMALL)
        self.assertEqual((model.input_shape, model.output_shape), ((2, 6, 6), (3,)))
        self.assertEqual((model.timesteps, model.encoding), (3, "direct"))
        self.assertEqual(model.parameters, 72 + 8 + 64 * 3 + 3)
        self.assertEqual(
            model.layers[2], spikefit.Layer("spikes", "leaky", (4, 4, 4), 0, True, False)
        )
        self.assertIn(spikefit.Tensor("conv.weight", (4, 2, 3, 3), True), model.tensors)
        self.assertIn(spikefit.Tensor("norm.running_var", (4,), False), model.tensors)
        self.assertEqual(model.outputs, (spikefit.Output(4, (3,), False, True),))

    def test_a_file_as_people_save_it_is_the_dict(self):
        text = json.dumps(SMALL, indent=2).replace("\n", "\r\n")
        with tempfile.TemporaryDirectory() as folder:
            for encoding in ["utf-8", "utf-8-sig", "utf-16"]:
                path = Path(folder, "my modèle.json")
                path.write_bytes(text.encode(encoding))
                for source in [path, str(path)]:
                    self.assertEqual(json.loads(spikefit.Model(source).json), SMALL)

    def test_overrides_are_values_or_assignments(self):
        wanted = {"optimizer.lr": np.float32(0.25), "layers.fc.name": "7", "timesteps": np.int64(9)}
        written = ["optimizer.lr=0.25", 'layers.fc.name="7"', "timesteps=9"]
        model = spikefit.Model(SMALL, wanted)
        self.assertEqual(model.json, spikefit.Model(SMALL, written).json)
        self.assertEqual((model.timesteps, model.layers[4].name), (9, "7"))
        self.assertEqual(model.learning_rate(0, 10, 10), 0.25)

    def test_it_can_be_pickled_and_copied(self):
        model = spikefit.Model("fashion", {"timesteps": 7})
        for other in [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]:
            self.assertEqual((other.name, other.timesteps), ("fashion", 7))
            self.assertEqual(other.tensors, model.tensors)

    def test_reach_leaves_out_what_the_loss_does_not_read(self):
        model = spikefit.Model(SMALL, {"outputs": ["spikes", "fc"]})
        reached = zip(model.tensors, model.reach([True, False]), strict=True)
        names = {tensor.name for tensor, is_reached in reached if is_reached}
        self.assertEqual(names, {"conv.weight", "norm.weight", "norm.bias"})

    def test_mistakes_are_named(self):
        for arguments, words in [
            (["vgg17"], "neither a model file nor an installed model.*vgg16"),
            ([SMALL, {"optimizer.lrr": 1}], "lrr"),
            ([SMALL | {"timesteps": float("nan")}], "cannot be written as JSON"),
            ([SMALL | {"layers": {1, 2}}], "it holds a set"),
            ([object()], "spikefit.compile"),
            (["models/a\0b"], "NUL"),
        ]:
            with self.subTest(words), self.assertRaisesRegex(spikefit.InvalidInput, words):
                spikefit.Model(*arguments)
        with self.assertRaisesRegex(spikefit.Error, "no/such.json"):
            spikefit.Model("no/such.json")
