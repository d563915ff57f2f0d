/* What the counted programs ask of stage.c, which `run` preloads. */
enum { CONNECTING_TURNS = 64, WARM_UP_TURNS = 512 };
/* The exit status of a run in which a message was not there at its counted poll. */
enum { LATE = 75 };

/* Stops the monotonic clock, so that no other thread has a timer to serve. */
void stage_stop_clock(void);
/* Has the software adapter, if there is one, do all the work that is posted. */
void stage_step_adapter(void);
/* Forgets what has been counted so far. */
void stage_start_counting(void);
