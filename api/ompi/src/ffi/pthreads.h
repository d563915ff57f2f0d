/* Open MPI 5's internal headers include three of its pthreads component, which it does not install.
 * This stands in for them: each name that they use is one of POSIX. */
#ifndef SPINWIRE_PTHREADS_H
#define SPINWIRE_PTHREADS_H

#include <pthread.h>
#include <sched.h>

#define opal_thread_internal_mutex_t pthread_mutex_t
#define opal_thread_internal_mutex_lock pthread_mutex_lock
#define opal_thread_internal_mutex_trylock pthread_mutex_trylock
#define opal_thread_internal_mutex_unlock pthread_mutex_unlock
#define opal_thread_internal_mutex_destroy pthread_mutex_destroy
/* No header asks for a recursive one. */
#define opal_thread_internal_mutex_init(mutex, is_recursive) pthread_mutex_init(mutex, NULL)

#define opal_thread_internal_cond_t pthread_cond_t
#define opal_thread_internal_cond_init(condition) pthread_cond_init(condition, NULL)
#define opal_thread_internal_cond_signal pthread_cond_signal
#define opal_thread_internal_cond_destroy pthread_cond_destroy

#define opal_tsd_key_t pthread_key_t
#define opal_tsd_get(key, value) (*(value) = pthread_getspecific(key))

static inline void opal_thread_yield(void) {
    sched_yield();
}

#endif
