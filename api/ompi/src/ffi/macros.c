#include "macros.h"

#include "ompi/mca/bml/base/base.h"

/* The other version lacks the weak symbols, and must be able to load the component to be told that it does not fit. */
#if OMPI_MAJOR_VERSION >= 5
#include "opal/mca/pmix/pmix-internal.h"
#define OPAL_PMIX_GLOBAL PMIX_GLOBAL
#pragma weak PMIx_Get
#pragma weak PMIx_Put
#pragma weak PMIx_Value_free
#pragma weak opal_pmix_convert_jobid
#pragma weak opal_output_check_verbosity
#pragma weak opal_threads_base_wait_sync_list
#pragma weak ompi_ftmpi_enabled
#pragma weak ompi_ftmpi_output_handle
#pragma weak ompi_request_is_failed_fn
#else
#include "opal/mca/pmix/pmix.h"
#pragma weak opal_pmix
#pragma weak opal_value_t_class
#endif

static char address_key[] = "pml.spinwire";

#if OMPI_MAJOR_VERSION >= 5 && OPAL_ENABLE_FT_MPI
bool spinwire_tolerates_faults(void) {
    return ompi_ftmpi_enabled;
}

/* Open MPI then fails each new call on it. Only in a job with fault tolerance would it also end pending ones. */
static int revoke_communicator(ompi_communicator_t *communicator, bool only_collectives) {
    *(only_collectives ? &communicator->coll_revoked : &communicator->comm_revoked) = true;
    return OMPI_SUCCESS;
}
#else
bool spinwire_tolerates_faults(void) {
    return false;
}
#define revoke_communicator NULL
#endif

void spinwire_prepare(mca_pml_base_module_t *module, bool has_progress_threads, bool has_threads) {
#if OMPI_MAJOR_VERSION >= 5
    module->pml_flags = MCA_PML_BASE_FLAG_SUPPORTS_EXT_CID;
    module->pml_revoke_comm = revoke_communicator;
    /* Windows need these transports, which before 5.0.9 only its own pml starts. Messages go without them. */
    mca_bml_base_init(has_progress_threads, has_threads);
#else
    (void)module, (void)has_progress_threads, (void)has_threads;
#endif
}

void spinwire_retain(opal_object_t *object) {
    OBJ_RETAIN(object);
}

void spinwire_release(opal_object_t *object) {
    OBJ_RELEASE(object);
}

void spinwire_request_construct(ompi_request_t *request) {
    OBJ_CONSTRUCT(request, ompi_request_t);
}

void spinwire_request_complete(ompi_request_t *request) {
    ompi_request_complete(request, true);
}

void spinwire_request_wait(ompi_request_t *request) {
    ompi_request_wait_completion(request);
}

void spinwire_request_fini(ompi_request_t *request) {
    OMPI_REQUEST_FINI(request);
}

ompi_message_t *spinwire_message_alloc(void) {
    return ompi_message_alloc();
}

void spinwire_message_return(ompi_message_t *message) {
    ompi_message_return(message);
}

uint32_t spinwire_context(ompi_communicator_t *communicator) {
#if OMPI_MAJOR_VERSION >= 5
    if (OMPI_COMM_IS_GLOBAL_INDEX(communicator)) return communicator->c_index;
    /* It was made from a group, and the launcher has counted out its base. At most one other shares that. */
    ompi_comm_extended_cid_t id = communicator->c_contextid;
    return 1u << 31 | (uint32_t)id.cid_base << 1 | (id.cid_sub.u64 != 0);
#else
    return communicator->c_contextid;
#endif
}

ompi_proc_t *spinwire_peer_lookup(ompi_communicator_t *communicator, int rank) {
    return ompi_comm_peer_lookup(communicator, rank);
}

int spinwire_modex_send(const void *bytes, size_t len) {
    int result;
    OPAL_MODEX_SEND_STRING(result, OPAL_PMIX_GLOBAL, address_key, (void *)bytes, len);
    return result;
}

bool spinwire_modex_receive(ompi_proc_t *process, void *bytes, size_t len) {
    uint8_t *sent = NULL;
    size_t sent_len;
    int result;
    OPAL_MODEX_RECV_STRING(result, address_key, &process->super.proc_name, &sent, &sent_len);
    bool is_whole = result == OPAL_SUCCESS && sent_len == len;
    if (is_whole) memcpy(bytes, sent, len);
    free(sent);
    return is_whole;
}

void spinwire_pack(const void *data, size_t count, ompi_datatype_t *type, void *packed, size_t len) {
    opal_convertor_t convertor;
    OBJ_CONSTRUCT(&convertor, opal_convertor_t);
    opal_convertor_copy_and_prepare_for_send(ompi_mpi_local_convertor, &type->super, count, data, 0, &convertor);
    opal_convertor_pack(&convertor, &(struct iovec){packed, len}, &(uint32_t){1}, &len);
    OBJ_DESTRUCT(&convertor);
}

void spinwire_unpack(void *data, size_t count, ompi_datatype_t *type, const void *packed, size_t len) {
    opal_convertor_t convertor;
    OBJ_CONSTRUCT(&convertor, opal_convertor_t);
    opal_convertor_copy_and_prepare_for_recv(ompi_mpi_local_convertor, &type->super, count, data, 0, &convertor);
    opal_convertor_unpack(&convertor, &(struct iovec){(void *)packed, len}, &(uint32_t){1}, &len);
    OBJ_DESTRUCT(&convertor);
}
