"""What a compiled module promises: its parameters, its state, and that nothing changes unseen."""

import copy
import io
import pickle
import random

import spikefit
import torch
from networks import STEPS, Net, Residual, SnnTorchNet, flat_net, norse_net, step_net
from snntorch import surrogate, utils
from spikingjelly.activation_based import functional
from spikingjelly.activation_based.surrogate import Sigmoid
from support import FRAMES, IMAGES, Case, in_float64, labels_for, reset, weighted
from torch import nn
from torch.nn import functional as F

FLAT = (STEPS, 5, 6)
GLOBAL_STEPS = 2


class Parameters(Case):
    def test_they_are_the_modules_own_under_the_same_keys(self):
        module = SnnTorchNet().to(memory_format=torch.channels_last)
        before = [(key, id(p), p.data_ptr(), p.stride()) for key, p in module.named_parameters()]
        net, judge = self.compiled(module, IMAGES, check=True)
        self.train(net, judge, IMAGES)
        self.step(net, judge, torch.randn(IMAGES).to(memory_format=torch.channels_last))
        self.assertEqual(
            [(k, id(p), p.data_ptr(), p.stride()) for k, p in net.named_parameters()], before
        )
        self.assertTrue(all(p.grad.stride() == p.stride() for p in net.parameters()))
        self.assertEqual(list(net.state_dict()), list(module.state_dict()))
        outer, fresh = nn.Sequential(net), nn.Sequential(SnnTorchNet())
        outer.load_state_dict(fresh.state_dict())
        self.assertTrue(torch.equal(module.fc.weight, fresh[0].fc.weight))

    def test_gradients_accumulate_in_place_and_are_clipped(self):
        net, judge = self.compiled(SnnTorchNet(), IMAGES)
        self.step(net, judge, torch.randn(IMAGES))
        places = [parameter.grad.data_ptr() for parameter in net.parameters()]
        net.fc.bias.grad = judge.fc.bias.grad = None
        self.step(net, judge, torch.randn(IMAGES))
        self.assertEqual(net.fc.weight.grad.data_ptr(), places[-3])
        for module in (net, judge):
            self.assertGreater(nn.utils.clip_grad_norm_(module.parameters(), 0.1), 0.1)
        self.assert_same_gradients(net, judge)

    def test_autograd_grad_and_parameters_hooks_leave_grad_to_autograd(self):
        net, judge = self.compiled(SnnTorchNet(), IMAGES)
        x, called = torch.randn(IMAGES), []
        self.step(net, judge, x)
        (ours,) = torch.autograd.grad(weighted(net(x)), [net.fc.weight])
        self.assert_near(ours, judge.fc.weight.grad, "the gradient that was asked for")
        self.assert_same_gradients(net, judge)
        for module in (net, judge):
            module.fc.weight.register_hook(lambda gradient: 3 * gradient)
            module.fc.bias.register_post_accumulate_grad_hook(called.append)
        self.step(net, judge, x)
        self.assertEqual(len(called), 2)

    def test_grad_stays_none_where_the_loss_does_not_reach(self):
        def body(net, x):
            hidden = net.a(x)
            return hidden, net.b(hidden)

        module = Net(body, a=nn.Linear(6, 5), b=nn.Linear(5, 2), unused=nn.Linear(1, 1))
        net, judge = self.compiled(module, (3, 6))
        self.step(net, judge, torch.randn(3, 6), lambda results, _: weighted(results[0]))
        self.assertEqual([p.grad is None for p in net.parameters()], [False] * 2 + [True] * 4)

    def test_a_backbone_between_a_stem_and_a_head_in_pytorch(self):
        def whole(backbone):
            torch.manual_seed(1)
            parts = {"stem": nn.Conv2d(2, 2, 1), "backbone": backbone, "head": nn.GRU(4, 3)}
            return Net(lambda s, x: s.head(s.backbone(s.stem(x).tanh())[1])[0], **parts)

        module = SnnTorchNet()
        judge = in_float64(whole(module))
        self.train(whole(spikefit.compile(module, torch.empty(IMAGES))), judge, IMAGES)

    def test_the_input_gets_its_gradient_even_from_a_frozen_module(self):
        net, judge = self.compiled(Residual().requires_grad_(False), FRAMES, time_axis=0)
        x = torch.randn(FRAMES, requires_grad=True)
        (theirs,) = torch.autograd.grad(weighted(judge(x.double())), x)
        weighted(net(x)).backward()
        self.assert_near(x.grad, theirs, "the input's gradient")
        reset(net)
        self.assertFalse(net(x.detach()).requires_grad)

    def test_two_forward_passes_before_one_backward_pass_and_two_after(self):
        net, judge = self.compiled(SnnTorchNet(), IMAGES)
        a, b = torch.randn(IMAGES), torch.randn(7, *IMAGES[1:])
        for module, kind in ((net, torch.float32), (judge, torch.float64)):
            first = module(a.to(kind))
            reset(judge)
            loss = weighted(first) + weighted(module(b.to(kind)))
            with torch.no_grad():
                module.eval()(a.to(kind))
            loss.backward(retain_graph=True)
            loss.backward()
        self.assert_same_gradients(net, judge)
        self.assert_same_state(net, judge)

    def test_a_call_in_eval_mode_keeps_its_statistics_until_its_backward_pass(self):
        net, judge = self.compiled(SnnTorchNet().eval(), IMAGES)
        x = torch.randn(IMAGES)
        weighted(judge(x.double())).backward()
        loss = weighted(net(x))
        net.train()(3 * x + 1)
        loss.backward()
        self.assert_same_gradients(net, judge)

    def test_a_repeated_pass_drops_the_same_elements(self):
        net, x = spikefit.compile(SnnTorchNet(0.5), torch.empty(IMAGES)), torch.randn(IMAGES)
        found = []
        for is_interrupted in (False, True):
            torch.manual_seed(3)
            loss = weighted(net(x))
            if is_interrupted:
                net(x)
            found.append(torch.autograd.grad(loss, net.fc.weight)[0])
        self.assertTrue(torch.equal(*found))

    def test_a_step_between_forward_and_backward_is_autograds_error(self):
        net, _ = self.compiled(SnnTorchNet(), IMAGES)
        loss = weighted(net(torch.randn(IMAGES)))
        with torch.no_grad():
            net.fc.weight.mul_(2)
        self.assertRaisesRegex(RuntimeError, "inplace", loss.backward)

    def test_copies_are_compiled_and_independent(self):
        net, judge = self.compiled(SnnTorchNet(), IMAGES)
        self.step(net, judge, torch.randn(IMAGES))
        average = torch.optim.swa_utils.AveragedModel(net)
        average.update_parameters(net)
        twin = copy.deepcopy(net)
        self.assertIsInstance(twin, spikefit.Compiled)
        self.assertIsNot(twin.fc.weight, net.fc.weight)
        self.assertIs(twin.fc.weight, twin.original.fc.weight)
        before = copy.deepcopy(net.state_dict())
        twin.zero_grad()
        judge.zero_grad()
        self.train(twin, judge, IMAGES)
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)

    def test_pickling(self):
        net, x = spikefit.compile(flat_net(), torch.empty(FLAT), time_axis=0), torch.randn(FLAT)
        expected, file = net(x), io.BytesIO()
        torch.save(net, file)
        file.seek(0)
        for loaded in (pickle.loads(pickle.dumps(net)), torch.load(file, weights_only=False)):
            self.assertEqual(loaded.plan.peak_bytes, net.plan.peak_bytes)
            functional.reset_net(loaded)
            self.assertTrue(torch.equal(loaded(x), expected))


class State(Case):
    def test_a_missing_reset_is_refused(self):
        for module, shape, options, name, reset_net in [
            (flat_net(), FLAT, {"time_axis": 0}, "reset_net", functional.reset_net),
            (step_net(), (5, 6), {}, "utils.reset", utils.reset),
        ]:
            net, x = spikefit.compile(module, torch.empty(shape), **options), torch.randn(shape)
            first = net(x)
            with self.refuses(name, "timesteps="):
                net(x)
            reset_net(net)
            self.assertTrue(torch.equal(net(x), first))
            reset_net(net)
            module(x)
            with self.refuses("has not been reset"):
                net(x)

    def test_none_is_needed_where_the_module_resets_or_timesteps_is_given(self):
        def body(net, x):
            result = net.net(x)
            functional.reset_net(net.net)
            return result

        for module, shape, options in [
            (step_net(), (5, 6), {"timesteps": STEPS}),
            (Net(body, net=flat_net()), FLAT, {"time_axis": 0}),
        ]:
            net, x = spikefit.compile(module, torch.empty(shape), **options), torch.randn(shape)
            self.assertTrue(torch.equal(net(x), net(x)))

    def test_an_inner_state_is_never_stale(self):
        def body(net, x):
            net.activity = net.net(x)
            return net.activity.mean(0)

        net = spikefit.compile(Net(body, net=flat_net()), torch.empty(FLAT), time_axis=0)
        net(torch.randn(FLAT))
        with self.refuses('"net.1.v" has no value'):
            net.net[1].v.mean()
        with self.refuses('"activity" has no value'):
            net.activity + 1
        other, _ = self.compiled(SnnTorchNet(), IMAGES)
        other(torch.randn(IMAGES))
        with self.refuses('"out.mem" has no value'):
            other.out.mem.tolist()
        self.assertEqual(len(other.original(torch.randn(IMAGES))[0]), STEPS)

    def test_norses_state_cannot_be_passed_back(self):
        net, x = spikefit.compile(norse_net(), torch.empty(IMAGES)), torch.randn(IMAGES)
        _, state = net(x, None)
        with self.refuses("timesteps="):
            net(x, state)
        with self.refuses("a neuron's state"):
            state[2].v.sum()


class NoSilentChange(Case):
    def test_changed_settings_take_effect(self):
        def replace_weight(net):
            net.fc.weight = nn.Parameter(net.fc.weight.detach().flip(0))

        def replace_data(net):
            net.fc.weight.data = net.fc.weight.data.flip(1)

        def replace_layer(net):
            net.features[3] = nn.AvgPool2d(2)

        net, judge = self.compiled(SnnTorchNet(), IMAGES)
        for number, change in enumerate(
            [
                lambda net: net.features[2].threshold.data.fill_(0.4),
                lambda net: setattr(net.out, "beta", net.out.beta * 0.5),
                lambda net: setattr(net.out, "spike_grad", surrogate.fast_sigmoid(2)),
                lambda net: setattr(net.features[1], "momentum", 0.5),
                lambda net: setattr(net, "steps", 3),
                lambda net: net.features[1].eval(),
                lambda net: net.fc.bias.requires_grad_(False),
                lambda net: net.features[0].requires_grad_(False),
                replace_weight,
                replace_data,
                replace_layer,
            ]
        ):
            with self.subTest(number):
                for module in (net, judge):
                    change(module)
                    module.zero_grad()
                self.step(net, judge, torch.randn(IMAGES))
                self.assert_same_state(net, judge)

    def test_a_surrogates_slope_and_a_global_take_effect(self):
        def body(net, x):
            return net.net(x.expand(GLOBAL_STEPS, *x.shape))

        net, judge = self.compiled(Net(body, net=flat_net()), (5, 6))
        for module in (net, judge):
            module.net[1].surrogate_function = Sigmoid()
        self.step(net, judge, torch.randn(5, 6))
        for module in (net, judge):
            module.net[1].surrogate_function.alpha = 1.0
        self.step(net, judge, torch.randn(5, 6))
        self.addCleanup(globals().update, GLOBAL_STEPS=GLOBAL_STEPS)
        globals()["GLOBAL_STEPS"] = 5
        self.step(net, judge, torch.randn(5, 6))

    def test_settings_in_classes_and_parents_take_effect(self):
        class Config:
            scale = 1.0

        class Parent(Net):
            factor = 1.0

            def forward(self, x):
                return self.fc(x) * Config.scale * self.factor

        class Child(Parent):
            def forward(self, x):
                return super().forward(x)

        net, judge = self.compiled(Child(None, fc=nn.Linear(6, 2)), (4, 6))
        for owner, name in ((Config, "scale"), (Parent, "factor")):
            setattr(owner, name, 3.0)
            self.step(net, judge, torch.randn(4, 6))

    def test_second_derivatives_are_refused(self):
        net = spikefit.compile(nn.Sequential(nn.Linear(6, 2)), torch.empty(4, 6), check=False)
        x = torch.randn(4, 6, requires_grad=True)
        with self.refuses("second derivatives"):
            torch.autograd.grad(net(x).sum(), x, create_graph=True)

    def test_dropout_follows_its_p_its_mode_and_the_seed(self):
        module = nn.Sequential(nn.Linear(6, 2000), nn.Dropout(0.5))
        net, x = spikefit.compile(module, torch.empty(2, 6)), torch.randn(2, 6)

        def run(seed):
            torch.manual_seed(seed)
            return net(x)

        self.assertTrue(torch.equal(run(1), run(1)))
        self.assertFalse(torch.equal(run(1), run(2)) or torch.equal(run(1), net(x)))
        for p in (0.5, 0.1):
            module[1].p = p
            self.assertAlmostEqual(float((net(x) == 0).float().mean()), p, delta=0.03)
        module[1].eval()
        torch.testing.assert_close(net(x), module(x))

    def test_what_cannot_take_effect_is_refused_at_the_call(self):
        net, x = self.compiled(SnnTorchNet(), IMAGES)[0], torch.randn(IMAGES)
        with net.fc.register_forward_hook(print), self.refuses('"fc" has a hook'):
            net(x)
        with net.fc.register_full_backward_hook(print), self.refuses('"fc" has a hook'):
            net(x)
        with nn.modules.module.register_module_forward_hook(print), self.refuses("all modules"):
            net(x)
        with net.register_forward_hook(lambda _, __, results: results[0]):
            self.assertIsInstance(net(x), torch.Tensor)
        with self.refuses("float64"):
            net(x.double())
        net.out.inhibition = True
        with self.refuses('"out"', "argmax"):
            net(x)
        net.out.inhibition = False
        with self.refuses("must be float32"):
            net.double()(x)
        with self.refuses("is on meta"):
            net.float().to("meta")(x)

    def test_what_a_trace_cannot_repeat_is_refused(self):
        def clamps(net, x):
            net.fc.weight.data.clamp_(-1, 1)
            return net.fc(x)

        def logs(net, x):
            net.log.append(1)
            return net.fc(x)

        for body, words in [
            (lambda s, x: s.fc(x) if x.sum() > 0 else x, "in bool: a branch"),
            (lambda s, x: s.fc(x) if s.fc.bias.sum() > 0 else x, "a branch"),
            (lambda s, x: s.fc(x) * x.max().item(), "in item"),
            (lambda s, x: s.fc(x) if random.random() < 2 else x, "random numbers"),
            (lambda s, x: s.fc(x) if torch.rand(1) < 2 else x, "random numbers"),
            (lambda s, x: (s.fc(x), object()), "returns a object"),
            (lambda s, x: s.fc(x).flip(0), "reorders samples"),
            (lambda s, x: s.fc(x) / s.fc.bias.detach().norm(), "from a trained parameter"),
            (lambda s, x: [y := s.fc(x), y.register_hook(print)][0], "in register_hook"),
            (lambda s, x: s.seen.update(calls=1) or s.fc(x), "changes seen"),
            (clamps, "changes fc.weight"),
            (logs, "changes log"),
        ]:
            module = Net(body, fc=nn.Linear(6, 6))
            module.log, module.seen = [], {}
            with self.subTest(words), self.refuses(words):
                spikefit.compile(module, torch.empty(4, 6))
            self.assertEqual((module.log, module.seen), ([], {}))

    def test_a_count_of_calls_is_refused_when_it_would_be_wrong(self):
        def counts(net, x):
            net.calls += 1
            return net.fc(x)

        module = Net(counts, fc=nn.Linear(6, 6))
        module.calls = 0
        net = spikefit.compile(module, torch.empty(4, 6))
        net(torch.randn(4, 6))
        with self.refuses('"calls" has no value'):
            net(torch.randn(4, 6))

    def test_compiling_changes_nothing(self):
        module = SnnTorchNet(0.5)
        weighted(module(torch.randn(IMAGES))).backward()
        module.fc.weight.register_hook(self.fail)

        def everything():
            gradients = [parameter.grad.clone() for parameter in module.parameters()]
            return copy.deepcopy(module.state_dict()), gradients, torch.get_rng_state()

        before = everything()
        net = spikefit.compile(module, torch.empty(IMAGES))
        torch.testing.assert_close(everything(), before, rtol=0, atol=0)
        self.assertTrue(all(part.training for part in net.modules()))
        self.assertFalse(any("forward" in vars(part) for part in module.modules()))

    def test_other_attributes_pass_through(self):
        module = flat_net()
        net = spikefit.compile(module, torch.empty(FLAT), time_axis=0)
        net.note = "mine"
        self.assertEqual(
            (module.note, len(net), net[0], list(net)), ("mine", 3, module[0], [*module])
        )
        self.assertFalse(net.eval().training or module.training)
        self.assertFalse(hasattr(net, "module"))

    def test_autocast_chooses_the_precision_unless_it_is_given(self):
        module, x = flat_net(), torch.randn(FLAT)
        results, gradients = {}, {}
        for given, is_on, expected in [(None, 0, "fp32"), (None, 1, "bf16"), ("fp32", 1, "fp32")]:
            net = spikefit.compile(module, x, time_axis=0, precision=given, check=False)
            with torch.autocast("cpu", torch.bfloat16, enabled=bool(is_on)):
                results[expected] = net(x.bfloat16())
                loss = F.cross_entropy(results[expected].mean(0), labels_for(5))
            (gradients[expected],) = torch.autograd.grad(loss, net[0].weight)
            self.assertEqual(net.plan.precision, expected)
        self.assertGreater(F.cosine_similarity(*(g.flatten() for g in gradients.values()), 0), 0.95)
        self.assertFalse(torch.equal(results["bf16"], results["fp32"]))
        self.assertLess((results["bf16"] - results["fp32"]).abs().median(), 0.02)

    def test_nothing_is_inferred_from_the_examples_values(self):
        module = flat_net()
        judge = in_float64(module)
        net = spikefit.compile(module, torch.ones(5, 6).expand(FLAT), time_axis=0)
        self.step(net, judge, torch.randn(FLAT))

    def test_the_check_catches_a_neuron_that_is_not_what_it_seems(self):
        """These act in another way on a batch as small as a trace's."""
        module = step_net()
        module[2].mem_reset = lambda mem: (mem > (0.1 if len(mem) > 3 else 1)).float()
        with self.refuses('first differs from the module at "2"'):
            spikefit.compile(module, torch.empty(5, 6), timesteps=STEPS)
        module = step_net()
        module[2].fire = lambda mem: module[2].spike_grad((mem - 0.5) * (1 + (len(mem) > 3)))
        with self.refuses("in a step of training"):
            spikefit.compile(module, torch.empty(5, 6), timesteps=STEPS)

    def test_an_error_names_each_module_and_the_largest_parts_that_can_run(self):
        body = nn.Sequential(*step_net(), Net(lambda _, x: x.cumsum(1)), nn.Linear(4, 2))
        late = Net(lambda _, x: x.sort().values)
        module = Net(lambda s, x: s.late(s.trunk(x)), trunk=body, late=late)
        words = (
            r'"trunk.4" \(Net\), in cumsum',
            r'"late" \(Net\), in sort',
            r"net.trunk\[0:4\] \(94%",
            r"trunk\[5\]",
        )
        with self.refuses(*words):
            spikefit.compile(module, torch.empty(5, 6), timesteps=STEPS)
        spikefit.compile(body[0:4], torch.empty(5, 6), timesteps=STEPS)
