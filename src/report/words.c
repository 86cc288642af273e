#include "report/words.h"

#include <stdio.h>
#include <string.h>

static bool is_printable(uint32_t code) {
    const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    const bool layout = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    const bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return !control && !layout && !surrogate && code <= 0x10ffff;
}

/* The C library's decoder would depend on the locale. */
size_t sfit_text_printable_length(const char *text) {
    static const uint32_t shortest_form_from[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0xc0) {
        return bytes[0] < 0x80 && is_printable(bytes[0]);
    }
    const size_t length = 2 + (bytes[0] >= 0xe0) + (bytes[0] >= 0xf0);
    uint32_t code = bytes[0] & (0xffU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80) {
            return 0;
        }
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    return code >= shortest_form_from[length] && is_printable(code) ? length : 0;
}

sfit_safe_text sfit_text_safe(const char *text) {
    sfit_safe_text safe;
    char *out = safe.text;
    const char *const limit = safe.text + sizeof safe.text - sizeof "\\xNN...";
    while (*text != '\0' && out <= limit) {
        const size_t length = sfit_text_printable_length(text);
        if (length > 0) {
            out = mempcpy(out, text, length);
            text += length;
        } else {
            out += snprintf(out, sizeof "\\xNN", "\\x%02x", (unsigned char)*text++);
        }
    }
    stpcpy(out, *text != '\0' ? "..." : "");
    return safe;
}

sfit_time_text sfit_text_time(double seconds) {
    const char *unit = "s";
    double value = seconds;
    if (seconds < 1) {
        unit = "ms";
        value *= 1000;
    } else if (seconds >= 7200) {
        unit = "h";
        value /= 3600;
    }
    sfit_time_text time;
    snprintf(time.text, sizeof time.text, value < 100 ? "%.3g %s" : "%.0f %s", value, unit);
    return time;
}

const char *sfit_text_device(sfit_device device) {
    return device == SFIT_DEVICE_CUDA ? "cuda" : "cpu";
}

const char *sfit_text_precision(sfit_precision precision) {
    static const char *const names[] = {"fp32", "bf16", "fp16"};
    return names[precision];
}
