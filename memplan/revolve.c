#include "memplan/revolve.h"

/* With s checkpoints and no chunk advanced over r times, C(s + r, s) chunks can be reversed. */
typedef struct reach {
    int64_t rounds; /* the least r that suffices */
    int64_t before; /* C(s + r - 1, s): what one round fewer reaches, less than the chunks */
} reach;

static reach reach_for(int64_t chunks, int64_t checkpoints) {
    if (checkpoints == 1) {
        return (reach){chunks - 1, chunks - 1};
    }
    reach found = {0, 0};
    for (int64_t reached = 1; reached < chunks;) {
        found.before = reached;
        found.rounds++;
        reached = reached * (checkpoints + found.rounds) / found.rounds;
    }
    return found;
}

int64_t sfit_revolve_split(int64_t chunks, int32_t checkpoints) {
    /* The part left behind must fit one round fewer; the part ahead, with one checkpoint fewer,
     * should need all but one of the rounds. */
    const reach found = reach_for(chunks, checkpoints);
    const int64_t least_ahead = found.before * checkpoints / (checkpoints + found.rounds - 1);
    const int64_t most_behind = chunks - least_ahead;
    return found.before < most_behind ? found.before : most_behind;
}

double sfit_revolve_replays(int64_t chunks, int32_t checkpoints) {
    if (chunks < 2) {
        return 0;
    }
    /* r * chunks - C(s + r, s + 1) */
    const reach found = reach_for(chunks, checkpoints);
    const double saved =
        (double)found.before * (double)(checkpoints + found.rounds) / (checkpoints + 1);
    return (double)found.rounds * (double)chunks - saved;
}
