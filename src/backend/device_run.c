// A run on a device that has a driver: its stream, its copies in and out, and whether it has to wait.
#include "backend/engine.h"

static bool stays(const ferrule_run *run, size_t index) {
    return run->stays && index < run->output_count && run->stays[index];
}

// Puts the run's work after all that it could disturb, or be disturbed by, through this value.
static fr_status order_after(fr_device_run *self, const ferrule_value *value, bool to_write) {
    if (!value || !value->place.space) return NULL;
    // Only the value's own space is asked what is queued on it, and this run would not be on that list.
    bool is_own = value->place.space == self->space;
    self->must_wait |= !is_own;
    // Work that read a spoiled tensor must be over, and have passed the failure on, before a write clears the mark.
    FR_TRY(fr_value_await(value, to_write, is_own && !value->is_spoiled ? self->stream : NULL));
    if (self->follows_user || !fr_value_is_shared(value)) return NULL;
    self->follows_user = true;
    return fr_space_synchronize_user(self->space);
}

fr_status fr_device_run_begin(ferrule_run *run) {
    fr_device_run *self = run->on_device;
    self->follows_user = run->timeline && run->timeline->lender == self->space;
    self->must_wait = !run->timeline || run->trace || !self->space->driver.record_event;
    for (size_t i = 0; i < run->output_count; i++) self->must_wait |= !stays(run, i);
    for (size_t i = 0; i < run->input_count; i++) FR_TRY(order_after(self, run->inputs[i], false));
    return NULL;
}

// The host's memory may change once the run has returned, so its uploads must be over even if its kernels are not.
static fr_status leave_queued(ferrule_run *run) {
    fr_device_run *self = run->on_device;
    if (self->uploaded) FR_TRY(self->space->driver.synchronize_event(self->space->context, self->uploaded));
    return fr_work_add(self->space, self->stream, run->timeline, (fr_value_span){run->inputs, run->input_count},
                       (fr_value_span){run->outputs, run->output_count});
}

static void forget_uploads(fr_device_run *self) {
    if (self->uploaded) self->space->driver.free_event(self->space->context, self->uploaded);
    self->uploaded = NULL;
}

fr_status fr_device_run_end(ferrule_run *run, fr_status status) {
    fr_device_run *self = run->on_device;
    if (!status && !self->must_wait) status = leave_queued(run);
    if (status || self->must_wait) {
        status = fr_stream_finish(self->space, self->stream, status);
    } else {
        fr_stream_give_back(self->space, self->stream);
    }
    forget_uploads(self);
    // Only now is it known whether the work that wrote the inputs has failed.
    for (size_t i = 0; self->must_wait && !status && i < run->input_count; i++) {
        if (run->inputs[i]) status = fr_value_await(run->inputs[i], false, NULL);
    }
    for (size_t i = 0; !status && i < run->output_count; i++) {
        if (run->outputs[i] && !stays(run, i)) status = fr_value_move_to(NULL, &run->outputs[i]);
    }
    return status;
}

// ---- What the backend calls ----

static fr_status check_driver(const ferrule_run *run) {
    return run->on_device ? NULL : fr_error(FERRULE_INVALID_ARGUMENT, "the backend has given its device no driver");
}

ferrule_stream *ferrule_run_stream(const ferrule_run *run) {
    return run->on_device ? run->on_device->stream->handle : NULL;
}

ferrule_status *ferrule_run_device_scratch(ferrule_run *run, size_t bytes, void **memory) {
    FR_TRY(check_driver(run));
    FR_TRY(fr_stream_reserve(run->on_device->space, run->on_device->stream, bytes));
    *memory = run->on_device->stream->scratch;
    return NULL;
}

ferrule_status *ferrule_run_read_input(ferrule_run *run, size_t index, ferrule_address target) {
    FR_TRY(check_driver(run));
    fr_device_run *self = run->on_device;
    const ferrule_driver *driver = &self->space->driver;
    const ferrule_value *input = ferrule_run_input(run, index);
    if (!input || !(input->place.space || ferrule_tensor_data(input)))
        return fr_error(FERRULE_INVALID_ARGUMENT, "input %zu is not a tensor of numbers", index);
    size_t bytes = fr_tensor_bytes(&input->tensor);
    if (!bytes) return NULL;
    if (input->place.space) return driver->copy(self->stream->handle, target, ferrule_tensor_address(input), bytes);
    FR_TRY(driver->upload(self->stream->handle, target, input->tensor.data, bytes));
    if (self->must_wait) return NULL;
    forget_uploads(self);
    ferrule_event *uploaded;
    FR_TRY(driver->record_event(self->stream->handle, &uploaded));
    self->uploaded = uploaded;
    return NULL;
}

ferrule_status *ferrule_run_device_output(ferrule_run *run, size_t index, ferrule_dtype dtype, const int64_t *dims,
                                          size_t rank, ferrule_address *target) {
    FR_TRY(check_driver(run));
    FR_TRY(fr_run_output_in(run->on_device->space, run, index, dtype, dims, rank));
    ferrule_value *output = run->outputs[index];
    FR_TRY(order_after(run->on_device, output, true));
    output->is_spoiled = false;
    *target = ferrule_tensor_address(output);
    return NULL;
}

ferrule_status *ferrule_run_write_output(ferrule_run *run, size_t index, ferrule_dtype dtype, const int64_t *dims,
                                         size_t rank, ferrule_address source) {
    FR_TRY(check_driver(run));
    const ferrule_driver *driver = &run->on_device->space->driver;
    ferrule_address target = {0};
    void *on_host = NULL;
    FR_TRY(stays(run, index) ? ferrule_run_device_output(run, index, dtype, dims, rank, &target)
                             : ferrule_run_output(run, index, dtype, dims, rank, &on_host));
    size_t bytes = fr_tensor_bytes(&run->outputs[index]->tensor);
    if (!bytes) return NULL;
    return on_host ? driver->download(ferrule_run_stream(run), on_host, source, bytes)
                   : driver->copy(ferrule_run_stream(run), target, source, bytes);
}
