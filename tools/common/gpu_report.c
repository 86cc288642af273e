#include "common/gpu_report.h"

#include "common/json.h"

static json_t *algorithm_words(const sfit_algorithm_info *info) {
    return json_pack("{ss++ so}", "what", info->shape, ", ", info->pass, "how",
                     json_sprintf("%s%s, %lld of %lld frames a call, %s of workspace%s%s",
                                  info->name, info->tensor_cores ? " on tensor cores" : "",
                                  (long long)info->frames_per_call, (long long)info->frames,
                                  sfit_size_format(info->workspace_bytes).text,
                                  info->note[0] ? "; " : "", info->note));
}

static json_t *algorithm_fields(const sfit_algorithm_info *info) {
    return json_pack("{ss ss ss sb sI sI sI ss*}", "pass", info->pass, "shape", info->shape, "name",
                     info->name, "tensor_cores", info->tensor_cores, "frames",
                     (json_int_t)info->frames, "frames_per_call", (json_int_t)info->frames_per_call,
                     "workspace_bytes", (json_int_t)info->workspace_bytes, "note",
                     info->note[0] ? info->note : NULL);
}

json_t *sfit_algorithms_json(const sfit_net *net, bool in_words) {
    json_t *list = json_array();
    sfit_algorithm_info info = SFIT_INIT(sfit_algorithm_info);
    for (size_t i = 0; list && sfit_net_algorithm(net, i, &info); i++) {
        list = sfit_json_append(list, in_words ? algorithm_words(&info) : algorithm_fields(&info));
    }
    return list;
}

static json_t *stage_words(const sfit_memory_stage_info *info) {
    return json_pack("{ss ss+}", "what", info->name, "how", sfit_size_format(info->bytes).text,
                     info->per_process ? "" : ", with what other programs took meanwhile");
}

static json_t *stage_fields(const sfit_memory_stage_info *info) {
    return json_pack("{ss sI sb}", "name", info->name, "bytes", (json_int_t)info->bytes,
                     "per_process", info->per_process);
}

json_t *sfit_memory_stages_json(const sfit_net *net, bool in_words) {
    json_t *list = json_array();
    sfit_memory_stage_info info = SFIT_INIT(sfit_memory_stage_info);
    for (size_t i = 0; list && sfit_net_memory_stage(net, i, &info); i++) {
        list = sfit_json_append(list, in_words ? stage_words(&info) : stage_fields(&info));
    }
    return list;
}
