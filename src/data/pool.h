/* An amount of heap that the loader's threads share. Some codec libraries allocate for themselves,
 * so a thread first sets aside all that its file can take, and waits until that much is free. */
#ifndef SFIT_DATA_POOL_H
#define SFIT_DATA_POOL_H

#include <pthread.h>

#include "base/hooks.h"

typedef struct sfit_pool {
    const sfit_hooks *hooks;
    uint64_t bytes, taken;
    pthread_mutex_t lock;
    pthread_cond_t freed;
} sfit_pool;

static inline sfit_pool sfit_pool_of(const sfit_hooks *hooks, uint64_t bytes) {
    return (sfit_pool){hooks, bytes, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

/* False if the whole pool is too small. The wait ends because no holder asks for more. */
static inline bool sfit_pool_take(sfit_pool *pool, uint64_t bytes) {
    if (bytes > pool->bytes) {
        return false;
    }
    pthread_mutex_lock(&pool->lock);
    while (bytes > pool->bytes - pool->taken) {
        pthread_cond_wait(&pool->freed, &pool->lock);
    }
    pool->taken += bytes;
    pthread_mutex_unlock(&pool->lock);
    return true;
}

static inline void sfit_pool_give_back(sfit_pool *pool, uint64_t bytes) {
    pthread_mutex_lock(&pool->lock);
    pool->taken -= bytes;
    pthread_cond_broadcast(&pool->freed);
    pthread_mutex_unlock(&pool->lock);
}

static inline void sfit_pool_destroy(sfit_pool *pool) {
    pthread_cond_destroy(&pool->freed);
    pthread_mutex_destroy(&pool->lock);
}

#endif
