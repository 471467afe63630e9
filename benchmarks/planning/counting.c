// Preloaded, this counts the bytes that posix_memalign has handed out, on all threads. Every CPU
// tensor of torch comes from there, so the count owes nothing to the planner's tracing.
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <pthread.h>

#define BUCKETS 65521

void *__libc_memalign(size_t, size_t), *__libc_malloc(size_t), __libc_free(void *);

static struct block { void *start; size_t size; struct block *next; } *blocks[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
size_t counted_now, counted_peak;

int posix_memalign(void **start, size_t alignment, size_t size) {
    if (!(*start = __libc_memalign(alignment, size))) return ENOMEM;
    struct block *new = __libc_malloc(sizeof *new), **first = &blocks[(uintptr_t)*start % BUCKETS];
    pthread_mutex_lock(&lock);
    *new = (struct block){*start, size, *first};
    *first = new;
    if ((counted_now += size) > counted_peak) counted_peak = counted_now;
    pthread_mutex_unlock(&lock);
    return 0;
}

void free(void *start) {
    struct block **link = &blocks[(uintptr_t)start % BUCKETS], *found = NULL;
    if (*link) {
        pthread_mutex_lock(&lock);
        while (*link && (*link)->start != start) link = &(*link)->next;
        if ((found = *link)) {
            *link = found->next;
            counted_now -= found->size;
        }
        pthread_mutex_unlock(&lock);
    }
    __libc_free(found);
    __libc_free(start);
}
