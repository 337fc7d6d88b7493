// What the host loads: a factory, which makes an execution provider for each of the host's sessions.
#include <stdlib.h>
#include <string.h>

#include "claim.h"
#include "kernel.h"

#define VENDOR "Ferrule"

// What is known of one copy of ONNX Runtime.
typedef struct host_facts {
    const OrtApi *ort;
    // Before 1.24.4, the host numbers groups from zero each time that it asks for some, and fails if two names clash.
    bool repeats_names;
} host_facts;

typedef struct provider_factory {
    OrtEpFactory host; // first, so that the host's pointer is to the whole
    host_facts facts;
} provider_factory;

// ---- The provider ----

typedef struct provider {
    OrtEp host; // first, so that the host's pointer is to the whole
    host_facts facts;
    ep_settings settings;
    bool has_compiled;
} provider;

static const char *provider_name(const OrtEp *self) {
    (void)self;
    return EP_NAME;
}

// The host rewrites a SequenceMap as a Loop, which fails if its body already has a group. So nothing is claimed there
// until the host offers the Loop's body.
static OrtStatus *is_in_sequence_map(const OrtGraph *graph, bool *inside) {
    for (*inside = false; graph && !*inside;) {
        const OrtNode *parent;
        const char *op;
        EP_TRY(ep_ort->Graph_GetParentNode(graph, &parent));
        if (!parent) break;
        EP_TRY(ep_ort->Node_GetOperatorType(parent, &op));
        EP_TRY(ep_ort->Node_GetGraph(parent, &graph));
        *inside = !strcmp(op, "SequenceMap");
    }
    return NULL;
}

static OrtStatus *must_decline(const provider *self, const OrtGraph *graph, bool *declines) {
    if (!self->facts.repeats_names) return is_in_sequence_map(graph, declines);
    const OrtNode *parent;
    EP_TRY(ep_ort->Graph_GetParentNode(graph, &parent));
    *declines = parent || self->has_compiled;
    return NULL;
}

static OrtStatus *get_capability(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
    ep_ort = ((provider *)self)->facts.ort;
    bool declines;
    EP_TRY(must_decline((provider *)self, graph, &declines));
    return declines ? NULL : ep_claim_groups(graph, &((provider *)self)->settings, claims);
}

static void release_kernels(OrtEp *self, OrtNodeComputeInfo **kernels, size_t count) {
    (void)self;
    for (size_t i = 0; i < count; i++) {
        ep_kernel_free(kernels[i]);
        kernels[i] = NULL;
    }
}

static OrtStatus *compile(OrtEp *self, const OrtGraph **groups, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **kernels, OrtNode **context_nodes) {
    (void)context_nodes;
    ep_ort = ((provider *)self)->facts.ort;
    ((provider *)self)->has_compiled = true;
    for (size_t i = 0; i < count; i++) {
        OrtStatus *status = ep_kernel_create(groups[i], fused[i], &((provider *)self)->settings, &kernels[i]);
        if (!status) continue;
        release_kernels(self, kernels, i);
        return status;
    }
    return NULL;
}

static void release_provider(OrtEpFactory *factory, OrtEp *self) {
    (void)factory;
    if (!self) return;
    ep_ort = ((provider *)self)->facts.ort;
    ep_settings_free(&((provider *)self)->settings);
    free(self);
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **created) {
    (void)devices, (void)metadata, (void)device_count;
    host_facts facts = ((provider_factory *)factory)->facts;
    ep_ort = facts.ort;
    provider *made = calloc(1, sizeof *made);
    EP_NEED(made);
    made->facts = facts;
    made->host = (OrtEp){.ort_version_supported = EP_API_VERSION,
                         .GetName = provider_name,
                         .GetCapability = get_capability,
                         .Compile = compile,
                         .ReleaseNodeComputeInfos = release_kernels};
    OrtStatus *status = ep_settings_read(options, logger, &made->settings);
    if (status) release_provider(factory, &made->host);
    *created = status ? NULL : &made->host;
    return status;
}

// ---- The factory ----

static const char *factory_name(const OrtEpFactory *self) {
    (void)self;
    return EP_NAME;
}

static const char *vendor(const OrtEpFactory *self) {
    (void)self;
    return VENDOR;
}

static uint32_t vendor_id(const OrtEpFactory *self) {
    (void)self;
    return 0; // Ferrule makes no hardware
}

static const char *version(const OrtEpFactory *self) {
    (void)self;
    return ferrule_version();
}

// Tensors pass in the host's memory, whichever device Ferrule's own options name.
static OrtStatus *offer_cpu(OrtEpFactory *self, const OrtHardwareDevice *const *devices, size_t count,
                            OrtEpDevice **offered, size_t room, size_t *offered_count) {
    ep_ort = ((provider_factory *)self)->facts.ort;
    *offered_count = 0;
    for (size_t i = 0; i < count && room && !*offered_count; i++) {
        if (ep_ort->HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
        EP_TRY(ep_ort->GetEpApi()->CreateEpDevice(self, devices[i], NULL, NULL, offered));
        *offered_count = 1;
    }
    return NULL;
}

static OrtStatus *no_allocator(OrtEpFactory *self, const OrtMemoryInfo *memory, const OrtKeyValuePairs *options,
                               OrtAllocator **allocator) {
    (void)self, (void)memory, (void)options;
    *allocator = NULL;
    return NULL;
}

static void release_allocator(OrtEpFactory *self, OrtAllocator *allocator) {
    (void)self, (void)allocator;
}

static OrtStatus *no_data_transfer(OrtEpFactory *self, OrtDataTransferImpl **transfer) {
    (void)self;
    *transfer = NULL;
    return NULL;
}

static bool has_streams(const OrtEpFactory *self) {
    (void)self;
    return false;
}

static const OrtEpFactory factory_functions = {
    .ort_version_supported = EP_API_VERSION,
    .GetName = factory_name,
    .GetVendor = vendor,
    .GetVendorId = vendor_id,
    .GetVersion = version,
    .GetSupportedDevices = offer_cpu,
    .CreateEp = create_provider,
    .ReleaseEp = release_provider,
    .CreateAllocator = no_allocator,
    .ReleaseAllocator = release_allocator,
    .CreateDataTransfer = no_data_transfer,
    .IsStreamAware = has_streams,
};

// The host looks these two up by name.
FERRULE_API OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base, const OrtLogger *logger,
                                         OrtEpFactory **factories, size_t room, size_t *count);
FERRULE_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory);

OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base, const OrtLogger *logger,
                             OrtEpFactory **factories, size_t room, size_t *count) {
    (void)registered_name, (void)logger;
    const OrtApi *api = base->GetApi(EP_API_VERSION);
    // An older host has other arguments after `base`, so they are not touched.
    if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "Ferrule's plug-in needs ONNX Runtime 1.23 or later");
    ep_ort = api;
    *count = 0;
    if (!room) return ep_error(ORT_INVALID_ARGUMENT, "there is no room for a factory");
    provider_factory *made = malloc(sizeof *made);
    EP_NEED(made);
    *made = (provider_factory){factory_functions, {api, strverscmp(base->GetVersionString(), "1.24.4") < 0}};
    factories[0] = &made->host;
    *count = 1;
    return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
    free(factory);
    return NULL;
}
