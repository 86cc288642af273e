#include "progress.h"

#include "duration.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define SECONDS_BETWEEN_BARS 0.1
#define SECONDS_BETWEEN_LINES 10.0
#define CLEAR_TO_END_OF_LINE "\033[K"

enum {
    DEFAULT_COLUMNS = 80,
    NARROWEST_BAR = 5,
    WIDEST_BAR = 30
};

void sfit_progress_begin(sfit_progress *progress, const char *label, int64_t total) {
    const char *terminal = getenv("TERM");
    const double now = sfit_seconds();
    *progress = (sfit_progress){
        .silent = progress->silent,
        .total = total,
        .started = now,
        .shown = now,
        .on_terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
    };
    snprintf(progress->label, sizeof progress->label, "%s", label);
}

static int terminal_columns(void) {
    struct winsize size = {0};
    const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
    return known ? size.ws_col : DEFAULT_COLUMNS;
}

/* The bar gets what room the text leaves. A line that wrapped could not be drawn over. */
static void draw_bar(const char *label, double fraction, const char *figures) {
    const int columns = terminal_columns() - 1;
    int width = columns - (int)(strlen(label) + strlen(" [] ") + strlen(figures));
    width = width < WIDEST_BAR ? width : WIDEST_BAR;
    char bar[WIDEST_BAR + sizeof " []"] = "";
    if (width >= NARROWEST_BAR) {
        snprintf(bar, sizeof bar, " [%*s]", width, "");
        memset(bar + strlen(" ["), '=', (size_t)(fraction * width));
    }
    char line[512];
    snprintf(line, sizeof line, "%s%s %s", label, bar, figures);
    fprintf(stderr, "\r%.*s" CLEAR_TO_END_OF_LINE, columns, line);
}

void sfit_progress_update(sfit_progress *progress, int64_t done, const sfit_scores *scores) {
    const double now = sfit_seconds();
    const double pause = progress->on_terminal ? SECONDS_BETWEEN_BARS : SECONDS_BETWEEN_LINES;
    if (progress->silent || done <= progress->before ||
        (now - progress->shown < pause && (progress->bar_is_drawn || !progress->on_terminal))) {
        return;
    }
    progress->shown = now;

    const sfit_scores_text shown = scores ? sfit_scores_format(scores, "") : (sfit_scores_text){""};
    const double total = fmax((double)progress->total, (double)done);
    const double rate = (double)(done - progress->before) / fmax(now - progress->started, 1e-9);
    const double left = (total - (double)done + progress->beyond) / rate;
    char figures[192];
    snprintf(figures, sizeof figures, "%3.0f%%%s  %.*f samples/s  %s left",
             floor(100 * (double)done / total), shown.text, rate < 10 ? 2 : 0, rate,
             sfit_duration_format(left).text);
    if (progress->on_terminal) {
        draw_bar(progress->label, (double)done / total, figures);
        progress->bar_is_drawn = true;
    } else {
        fprintf(stderr, "%s %s\n", progress->label, figures);
    }
}

void sfit_progress_clear(sfit_progress *progress) {
    if (progress->bar_is_drawn) {
        fputs("\r" CLEAR_TO_END_OF_LINE, stderr);
        progress->bar_is_drawn = false;
    }
}
