/* What Open MPI offers only as macros and inline functions, as functions that Rust can call. */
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

void spinwire_retain(opal_object_t *object);
void spinwire_release(opal_object_t *object);

void spinwire_request_construct(ompi_request_t *request);
void spinwire_request_complete(ompi_request_t *request);
void spinwire_request_wait(ompi_request_t *request);
void spinwire_request_fini(ompi_request_t *request);

ompi_message_t *spinwire_message_alloc(void);
void spinwire_message_return(ompi_message_t *message);

ompi_proc_t *spinwire_peer_lookup(ompi_communicator_t *communicator, int rank);
int spinwire_modex_send(const void *bytes, size_t len);
/* False unless `process` has sent just `len` bytes. */
bool spinwire_modex_receive(ompi_proc_t *process, void *bytes, size_t len);

/* Each converts the first `len` bytes of the packed form. */
void spinwire_pack(const void *data, size_t count, ompi_datatype_t *type, void *packed, size_t len);
void spinwire_unpack(void *data, size_t count, ompi_datatype_t *type, const void *packed, size_t len);
