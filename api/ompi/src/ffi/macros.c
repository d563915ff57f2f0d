#include "macros.h"

#include "opal/mca/pmix/pmix.h"

/* Open MPI 5 has neither, and must be able to load the component to be told that it does not fit. */
#pragma weak opal_pmix
#pragma weak opal_value_t_class

static char address_key[] = "pml.spinwire";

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
