/* Whether a net is in a state to do what it is asked. */
#include "base/error.h"
#include "train/net.h"

sfit_status sfit_net_require_sound(const sfit_net *net, sfit_error *error) {
    if (net->broken) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "an earlier step failed part-way, so this net can only be destroyed");
    }
    return SFIT_OK;
}

sfit_status sfit_net_require_idle(const sfit_net *net, sfit_error *error) {
    SFIT_TRY(sfit_net_require_sound(net, error));
    if (net->submitted != net->collected) {
        return SFIT_FAIL(error, SFIT_INVALID, "a step is in flight; call sfit_net_collect first");
    }
    return SFIT_OK;
}

sfit_status sfit_net_require_whole_step(const sfit_net *net, sfit_error *error) {
    SFIT_TRY(sfit_net_require_idle(net, error));
    if (net->pending_samples > 0) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "a step is half done; give it a batch without `more_follow` first");
    }
    return SFIT_OK;
}

sfit_status sfit_net_require_training(const sfit_net *net, sfit_error *error) {
    if (!net->plan->target.trains) {
        return SFIT_FAIL(error, SFIT_INVALID,
                         "this net was planned for inference and cannot train");
    }
    return SFIT_OK;
}
