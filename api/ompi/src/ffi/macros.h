/* What Open MPI offers only as macros and inline functions, or differently in 4.1 and 5.0, in a form that Rust can use. */
#include "ompi_config.h"

#include "ompi/communicator/communicator.h"
#include "ompi/constants.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/mca/pml/base/pml_base_bsend.h"
#include "ompi/mca/pml/pml.h"
#include "ompi/message/message.h"
#include "ompi/proc/proc.h"
#include "ompi/runtime/mpiruntime.h"

enum spinwire_result {
    SUCCESS = OMPI_SUCCESS,
    NOT_AVAILABLE = OMPI_ERR_NOT_AVAILABLE,
    UNREACHABLE = OMPI_ERR_UNREACH,
};

enum spinwire_version { PML_MINOR_VERSION = OMPI_MAJOR_VERSION >= 5 ? 1 : 0 };

/* Whether the job was started `--with-ft`. */
bool spinwire_tolerates_faults(void);
/* Does what version 5 wants of a module beyond version 4. */
void spinwire_prepare(mca_pml_base_module_t *module, bool has_progress_threads, bool has_threads);

void spinwire_retain(opal_object_t *object);
void spinwire_release(opal_object_t *object);

void spinwire_request_construct(ompi_request_t *request);
void spinwire_request_complete(ompi_request_t *request);
void spinwire_request_wait(ompi_request_t *request);
void spinwire_request_fini(ompi_request_t *request);

ompi_message_t *spinwire_message_alloc(void);
void spinwire_message_return(ompi_message_t *message);

/* A number that all of its ranks agree on, and that none of their other communicators has. Never INT32_MAX. */
uint32_t spinwire_context(ompi_communicator_t *communicator);
ompi_proc_t *spinwire_peer_lookup(ompi_communicator_t *communicator, int rank);
int spinwire_modex_send(const void *bytes, size_t len);
/* False unless `process` has sent just `len` bytes. */
bool spinwire_modex_receive(ompi_proc_t *process, void *bytes, size_t len);

/* Each converts the first `len` bytes of the packed form. */
void spinwire_pack(const void *data, size_t count, ompi_datatype_t *type, void *packed, size_t len);
void spinwire_unpack(void *data, size_t count, ompi_datatype_t *type, const void *packed, size_t len);
