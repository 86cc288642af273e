// The planner on schedules written by hand: it needs no model.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>
#include <vector>

extern "C" {
#include "memplan/chain.h"
#include "memplan/remake.h"
#include "memplan/revolve.h"
#include "memplan/walk.h"
}

namespace {

using testing::HasSubstr;

constexpr uint64_t kUnit = SFIT_ALIGNMENT;

class Sketch {
  public:
    int32_t buffer(uint64_t units, sfit_axis axis = SFIT_AXIS_NONE, int64_t extent = 1,
                   sfit_span span = SFIT_SPAN_TIMELESS) {
        sfit_buffer b{};
        b.axis = axis;
        b.extent = extent;
        b.unit_bytes = units * kUnit;
        b.copies = 1;
        b.span = span;
        buffers.push_back(b);
        return static_cast<int32_t>(buffers.size()) - 1;
    }

    void op(const std::vector<sfit_use> &op_uses) {
        sfit_scheduled_op o{};
        o.first_use = static_cast<int32_t>(uses.size());
        o.use_count = static_cast<int32_t>(op_uses.size());
        o.loop = open_;
        o.backward = backward;
        uses.insert(uses.end(), op_uses.begin(), op_uses.end());
        ops.push_back(o);
    }

    void open(sfit_axis axis, int64_t extent, int64_t tile, int32_t checkpoints = 0) {
        loops.push_back({axis, extent, tile, open_, next(), 0, checkpoints > 0, 0, 0, checkpoints});
        open_ = static_cast<int32_t>(loops.size()) - 1;
    }

    void begin_turn() {
        loops[open_].turn_begin = next();
    }

    void end_turn() {
        loops[open_].turn_end = next();
    }

    void close() {
        loops[open_].end = next();
        open_ = loops[open_].parent;
    }

    // The schedule borrows the vectors, so a test can tamper with them afterwards.
    sfit_schedule &plan() {
        schedule.ops = {ops.data(), next(), 0};
        schedule.uses = {uses.data(), static_cast<int32_t>(uses.size()), 0};
        schedule.buffers = {buffers.data(), static_cast<int32_t>(buffers.size()), 0};
        schedule.loops = {loops.data(), static_cast<int32_t>(loops.size()), 0};
        EXPECT_EQ(sfit_schedule_analyse(&schedule, nullptr), SFIT_OK);
        EXPECT_EQ(sfit_schedule_pack(&schedule, nullptr), SFIT_OK);
        return schedule;
    }

    [[nodiscard]] std::string verdict() const {
        sfit_error error{};
        return sfit_schedule_check(&schedule, &error) == SFIT_OK ? "sound" : error.message;
    }

    std::vector<sfit_scheduled_op> ops;
    std::vector<sfit_use> uses;
    std::vector<sfit_buffer> buffers;
    std::vector<sfit_loop> loops;
    sfit_schedule schedule{};
    bool backward = false;

  private:
    [[nodiscard]] int32_t next() const {
        return static_cast<int32_t>(ops.size());
    }

    int32_t open_ = SFIT_NONE;
};

// input -> loop over 8 samples in tiles of 2 { a tile -> another tile -> output } -> use.
class TiledSchedule : public testing::Test {
  protected:
    void SetUp() override {
        s.op({{input, SFIT_WRITE}});
        s.open(SFIT_AXIS_SAMPLES, 8, 2);
        s.op({{input, SFIT_READ}, {first, SFIT_WRITE}});
        s.op({{first, SFIT_READ}, {second, SFIT_WRITE}});
        s.op({{second, SFIT_READ}, {output, SFIT_WRITE}});
        s.close();
        s.op({{output, SFIT_READ}});
        s.plan();
        ASSERT_EQ(s.verdict(), "sound");
    }

    Sketch s;
    int32_t input = s.buffer(1, SFIT_AXIS_SAMPLES, 8);
    int32_t first = s.buffer(1, SFIT_AXIS_SAMPLES, 8);
    int32_t second = s.buffer(1, SFIT_AXIS_SAMPLES, 8);
    int32_t output = s.buffer(1, SFIT_AXIS_SAMPLES, 8);
};

TEST_F(TiledSchedule, OnlyWhatStaysInsideALoopShrinks) {
    EXPECT_EQ(s.buffers[first].bytes, 2 * kUnit);
    EXPECT_EQ(s.buffers[input].bytes, 8 * kUnit);
    EXPECT_EQ(s.buffers[input].last, 3);
    EXPECT_EQ(s.buffers[output].first, 1);
    EXPECT_EQ(s.schedule.live_bytes, 20 * kUnit);
    EXPECT_EQ(s.schedule.arena_bytes, 20 * kUnit);
}

TEST_F(TiledSchedule, TheCheckerCatchesOperandsThatOverlap) {
    s.buffers[second].offset = s.buffers[first].offset;
    EXPECT_THAT(s.verdict(), HasSubstr("overlaps another operand"));
}

TEST_F(TiledSchedule, TheCheckerCatchesAFreeBeforeTheLoopComesRound) {
    s.buffers[input].last = 1;
    s.buffers[second].offset = s.buffers[input].offset;
    EXPECT_THAT(s.verdict(), HasSubstr("buffer 0 is read after being overwritten"));
}

TEST_F(TiledSchedule, TheCheckerCatchesEarlierTilesBeingOverwritten) {
    s.buffers[first].offset = s.buffers[output].offset;
    EXPECT_THAT(s.verdict(), HasSubstr("buffer 3 is read after being overwritten"));
}

TEST_F(TiledSchedule, TheCheckerCatchesAFreeBeforeTheLastUse) {
    s.buffers[output].last = 3;
    EXPECT_THAT(s.verdict(), HasSubstr("outside its lifetime"));
}

TEST_F(TiledSchedule, TheCheckerCatchesATileReadAsAWhole) {
    s.buffers[output].tile_loop = 0;
    EXPECT_THAT(s.verdict(), HasSubstr("holds another tile"));
}

TEST_F(TiledSchedule, TheCheckerCatchesBadSizesAndPlaces) {
    s.buffers[first].bytes = kUnit;
    EXPECT_THAT(s.verdict(), HasSubstr("too small"));
    s.buffers[first].offset = s.schedule.arena_bytes;
    EXPECT_THAT(s.verdict(), HasSubstr("outside the arena"));
}

TEST_F(TiledSchedule, TheCheckerCatchesATiledBarrier) {
    s.ops[2].reduces = SFIT_AXIS_BIT(SFIT_AXIS_SAMPLES);
    EXPECT_THAT(s.verdict(), HasSubstr("reduces over"));
}

TEST_F(TiledSchedule, TheCheckerCatchesAWeightBeingOverwritten) {
    s.buffers[input].tenure = SFIT_PERSISTENT;
    s.buffers.push_back(s.buffers[input]);
    s.schedule.buffers = {s.buffers.data(), 5, 0};
    s.uses[0].access = SFIT_WRITE;
    EXPECT_THAT(s.verdict(), HasSubstr("must last"));
}

// Ops: 0 forward, 1 turn, 2 backward.
struct Reversal {
    Reversal(int64_t chunks, int32_t checkpoints) {
        s.buffers[state].tenure = SFIT_CHECKPOINT;
        s.buffers[state].copies = checkpoints;
        s.open(SFIT_AXIS_TIME, chunks, 1, checkpoints);
        s.op({{state, SFIT_STATE_IN}, {state, SFIT_STATE_OUT}, {kept, SFIT_WRITE}});
        s.begin_turn();
        s.op({{sum, SFIT_WRITE}});
        s.end_turn();
        s.op({{state, SFIT_STATE_IN}, {kept, SFIT_READ}, {sum, SFIT_MODIFY}});
        s.close();
        s.plan();
    }

    Sketch s;
    int32_t state = s.buffer(1);
    int32_t kept = s.buffer(1, SFIT_AXIS_NONE, 1, SFIT_SPAN_CHUNK);
    int32_t sum = s.buffer(1);
};

TEST(Reversal, TheCheckerCatchesLostCheckpoints) {
    Reversal r(9, 2);
    ASSERT_EQ(r.s.verdict(), "sound");
    r.s.buffers[r.sum].offset = r.s.buffers[r.state].offset;
    EXPECT_THAT(r.s.verdict(), HasSubstr("does not hold the state"));
    r.s.buffers[r.state].copies = 1;
    EXPECT_THAT(r.s.verdict(), HasSubstr("fewer checkpoints"));
}

TEST(ForwardLoop, AChunksFirstStateOutlastsItOnlyWithTwoCheckpoints) {
    Sketch s;
    const int32_t state = s.buffer(1);
    s.buffers[state].tenure = SFIT_CHECKPOINT;
    s.buffers[state].copies = 2;
    s.open(SFIT_AXIS_TIME, 5, 1);
    s.loops[0].checkpoints = 2;
    s.op({{state, SFIT_STATE_IN}, {state, SFIT_STATE_OUT}});
    s.op({{state, SFIT_STATE_IN}});
    s.close();
    s.plan();
    EXPECT_EQ(s.verdict(), "sound");
    s.loops[0].checkpoints = 1;
    EXPECT_THAT(s.verdict(), HasSubstr("does not hold the state"));
}

// A backward pass of three sweeps: first -> second -> weights' gradient, each behind a sum.
class Remaking : public testing::Test {
  protected:
    void SetUp() override {
        for (const int32_t inner : {first, second}) {
            s.buffers[inner].upkeep = SFIT_HOLD_OR_REMAKE;
        }
        s.buffers[weights].tenure = s.buffers[sum].tenure = SFIT_PERSISTENT;
        s.backward = true;
        s.op({{given, SFIT_WRITE}});
        sweep({{given, SFIT_READ}, {weights, SFIT_READ}, {first, SFIT_WRITE}, {sum, SFIT_MODIFY}});
    }

    void TearDown() override {
        sfit_schedule_free(&remade);
    }

    void sweep(const std::vector<sfit_use> &uses) {
        s.open(SFIT_AXIS_SAMPLES, 8, 1);
        s.op(uses);
        s.close();
    }

    void finish() {
        sweep({{first, SFIT_READ}, {second, SFIT_WRITE}});
        sweep({{second, SFIT_READ}, {sum, SFIT_MODIFY}});
        s.op({{sum, SFIT_READ}, {weights, SFIT_MODIFY}});
        const sfit_mode mode = SFIT_STREAM_TILES;
        ASSERT_EQ(sfit_schedule_remake(&s.plan(), &mode, &remade, nullptr), SFIT_OK);
        ASSERT_EQ(sfit_schedule_analyse(&remade, nullptr), SFIT_OK);
        ASSERT_EQ(sfit_schedule_pack(&remade, nullptr), SFIT_OK);
        ASSERT_EQ(sfit_schedule_check(&remade, nullptr), SFIT_OK);
        ASSERT_EQ(verdict(), "sound");
    }

    [[nodiscard]] std::vector<int32_t> origins() const {
        std::vector<int32_t> all(remade.ops.count);
        std::transform(remade.ops.at, remade.ops.at + remade.ops.count, all.begin(),
                       [](const sfit_scheduled_op &op) { return op.origin; });
        return all;
    }

    [[nodiscard]] sfit_use &use(int32_t op, int32_t operand) const {
        return remade.uses.at[remade.ops.at[op].first_use + operand];
    }

    [[nodiscard]] std::string verdict() const {
        sfit_error error{};
        const sfit_status status = sfit_schedule_check_remade(&s.schedule, &remade, &error);
        return status == SFIT_OK ? "sound" : error.message;
    }

    Sketch s;
    int32_t weights = s.buffer(1);
    int32_t sum = s.buffer(1);
    int32_t given = s.buffer(1, SFIT_AXIS_SAMPLES, 8);
    int32_t first = s.buffer(10, SFIT_AXIS_SAMPLES, 8);
    int32_t second = s.buffer(10, SFIT_AXIS_SAMPLES, 8);
    sfit_schedule remade{};
};

TEST_F(Remaking, AGradientIsMadeWhereItIsUsedAndNeverWhole) {
    finish();
    EXPECT_THAT(origins(), testing::ElementsAre(0, 1, 1, 2, 3, 4));
    EXPECT_EQ(s.schedule.live_bytes, 162 * kUnit);
    EXPECT_EQ(remade.live_bytes, 30 * kUnit);
}

TEST_F(Remaking, WhatCannotBeMadeAgainIsHeld) {
    s.op({{weights, SFIT_MODIFY}});
    finish();
    EXPECT_THAT(origins(), testing::ElementsAre(0, 1, 2, 3, 4, 5));
    EXPECT_EQ(remade.buffers.at[first].bytes, 80 * kUnit);
}

TEST_F(Remaking, TheCheckerCatchesATermAddedTwice) {
    finish();
    use(2, 3) = {sum, SFIT_MODIFY};
    EXPECT_THAT(verdict(), HasSubstr("buffer 1 holds another value"));
}

TEST_F(Remaking, TheCheckerCatchesATermLeftOut) {
    finish();
    use(1, 3) = use(2, 3);
    EXPECT_THAT(verdict(), HasSubstr("buffer 1 holds another value"));
}

TEST_F(Remaking, TheCheckerCatchesWeightsThatWereUpdatedTooSoon) {
    finish();
    use(1, 1).access = SFIT_MODIFY;
    EXPECT_THAT(verdict(), HasSubstr("buffer 0 holds another value"));
}

struct Journey {
    std::map<int32_t, int64_t> precedes = {{SFIT_NONE, 0}};
    std::vector<int64_t> first_visits, reversed;
    int64_t forward_runs = 0, turns = 0, last_forward = -1;
};

sfit_status travel(void *context, int32_t op, const sfit_cursor *cursor) {
    auto &j = *static_cast<Journey *>(context);
    const int64_t step = cursor->first[SFIT_AXIS_TIME];
    if (op == 1) {
        j.turns++;
        return SFIT_OK;
    }
    EXPECT_EQ(j.precedes.at(cursor->checkpoint_in), step);
    if (op == 2) {
        EXPECT_EQ(j.last_forward, step);
        j.reversed.push_back(step);
        return SFIT_OK;
    }
    j.forward_runs++;
    j.last_forward = step;
    if (!cursor->replay) {
        j.first_visits.push_back(step);
    }
    if (cursor->checkpoint_out != SFIT_NONE) {
        j.precedes[cursor->checkpoint_out] = step + 1;
    }
    return SFIT_OK;
}

TEST(Reversal, WalksBackwardWithTheFewestReplays) {
    // fewest[s][n], by trying every place for the next checkpoint.
    constexpr int kChunks = 40;
    constexpr int kCheckpoints = 5;
    std::vector<std::vector<double>> fewest(kCheckpoints + 1,
                                            std::vector<double>(kChunks + 1, INFINITY));
    for (int checkpoints = 0; checkpoints <= kCheckpoints; checkpoints++) {
        fewest[checkpoints][1] = 0;
        for (int chunks = 2; checkpoints > 0 && chunks <= kChunks; chunks++) {
            for (int split = 1; split < chunks; split++) {
                fewest[checkpoints][chunks] = std::min(
                    fewest[checkpoints][chunks],
                    split + fewest[checkpoints - 1][chunks - split] + fewest[checkpoints][split]);
            }
            const Reversal r(chunks, checkpoints);
            Journey j;
            const sfit_walk walk = {&r.s.schedule, 1, chunks, 0, travel, &j};
            ASSERT_EQ(sfit_walk_run(&walk), SFIT_OK);
            SCOPED_TRACE(testing::Message()
                         << chunks << " chunks, " << checkpoints << " checkpoints");
            EXPECT_EQ(j.forward_runs - chunks, fewest[checkpoints][chunks]);
            EXPECT_EQ(sfit_revolve_replays(chunks, checkpoints), fewest[checkpoints][chunks]);
            EXPECT_EQ(j.turns, 1);
            EXPECT_LT(j.precedes.rbegin()->first, checkpoints);
            ASSERT_EQ(j.first_visits.size(), chunks);
            EXPECT_TRUE(std::is_sorted(j.first_visits.begin(), j.first_visits.end()));
            EXPECT_EQ(j.reversed,
                      std::vector<int64_t>(j.first_visits.rbegin(), j.first_visits.rend()));
        }
    }
}

class Seeded : public testing::TestWithParam<uint32_t> {
  protected:
    std::mt19937 random{GetParam()};
};

TEST_P(Seeded, RandomLifetimesPackSoundly) {
    Sketch s;
    std::vector<int32_t> alive;
    for (int step = 0; step < 200; step++) {
        std::vector<sfit_use> uses = {{s.buffer(1 + random() % 100), SFIT_WRITE}};
        if (alive.size() > random() % 20) {
            std::swap(alive[random() % alive.size()], alive.back());
            uses.push_back({alive.back(), SFIT_READ});
            alive.pop_back();
        }
        alive.push_back(uses[0].buffer);
        s.op(uses);
    }
    const sfit_schedule &schedule = s.plan();
    EXPECT_EQ(s.verdict(), "sound");
    EXPECT_GE(schedule.arena_bytes, schedule.live_bytes);
    EXPECT_LE(schedule.arena_bytes, schedule.live_bytes * 5 / 4);
}

struct Path {
    uint64_t kept = 0, peak = 0;
    double seconds = 0;

    [[nodiscard]] Path then(const sfit_chain &chain, sfit_pick pick) const {
        const sfit_option &option = chain.table[pick.link * chain.options + pick.option];
        return {kept + option.kept, std::max(peak, kept + option.peak), seconds + option.seconds};
    }
};

void try_every_path(const sfit_chain &chain, int32_t block, Path so_far,
                    std::map<uint64_t, double> &fastest_at) {
    if (block == chain.blocks) {
        double &known = fastest_at.emplace(so_far.peak, so_far.seconds).first->second;
        known = std::min(known, so_far.seconds);
    }
    for (int32_t link = 0; link < chain.link_count; link++) {
        for (int32_t at = 0; chain.links[link].first == block && at < chain.options; at++) {
            try_every_path(chain, chain.links[link].end, so_far.then(chain, {link, at}),
                           fastest_at);
        }
    }
}

TEST_P(Seeded, TheChainSolverAgreesWithBruteForce) {
    const std::vector<sfit_chain_link> links = {{0, 1}, {1, 2}, {0, 2}, {2, 3}, {3, 4},
                                                {1, 4}, {4, 5}, {4, 5}, {5, 6}, {3, 6}};
    std::vector<sfit_option> table(links.size() * 4);
    for (size_t at = 0; at < table.size(); at++) {
        const int32_t length = links[at / 4].end - links[at / 4].first;
        table[at].kept = random() % 30 * length;
        table[at].peak = table[at].kept + random() % 50;
        table[at].seconds = static_cast<double>(random() % 100 * length);
    }
    std::vector<sfit_outlook> ahead(7);
    const sfit_chain chain = {6, 10, 4, links.data(), table.data(), ahead.data(), nullptr};
    std::map<uint64_t, double> fastest_at;
    try_every_path(chain, 0, {}, fastest_at);
    EXPECT_EQ(sfit_chain_least_bytes(&chain), fastest_at.begin()->first);
    std::vector<sfit_pick> picks(6);
    double best = INFINITY;
    for (const auto &[limit, seconds] : fastest_at) {
        best = std::min(best, seconds);
        double found = INFINITY;
        ASSERT_EQ(sfit_chain_solve(&chain, limit, &found, picks.data(), nullptr), SFIT_OK);
        EXPECT_EQ(found, best);
        Path path;
        for (int32_t block = 0; block < 6; block = links[picks[block].link].end) {
            ASSERT_EQ(links[picks[block].link].first, block);
            path = path.then(chain, picks[block]);
        }
        EXPECT_LE(path.peak, limit);
        EXPECT_EQ(path.seconds, best);
    }
}

INSTANTIATE_TEST_SUITE_P(Seeds, Seeded, testing::Range(0U, 10U));

} // namespace
