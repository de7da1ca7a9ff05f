/* nvJPEG's decoding API over libjpeg, compiled against the real header. It refuses calls out of order, and does its
 * "device" work only when the emulated stream runs it. It says nothing about real nvJPEG's pixels or speed. */
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>
#include <nvjpeg.h>

void (*double_enqueue)(cudaStream_t, void (*)(void *), void *);
/* Set by tests: a status for every decode to return, and whether there is an engine. The rest are counters. */
int double_status, double_batch_status, double_has_engine = 1;
_Atomic int double_objects, double_misuses, double_single_images, double_batched_images;

#define MISUSE(condition) if (condition) { double_misuses++; return NVJPEG_STATUS_INTERNAL_ERROR; }
#define CREATE(out) (double_objects++, *(out) = calloc(1, sizeof **(out)), NVJPEG_STATUS_SUCCESS)
#define DESTROY(object) { double_objects--; (void)(object); return NVJPEG_STATUS_SUCCESS; } /* leaked: work may be pending */

struct nvjpegHandle { nvjpegBackend_t backend; };
struct nvjpegJpegDecoder { nvjpegBackend_t backend; };
struct nvjpegJpegStream { const unsigned char *data; size_t size; int width, height, progressive, whole; };
struct nvjpegDecodeParams { nvjpegOutputFormat_t format; int x, y, width, height; };
struct nvjpegBufferPinned { struct nvjpegJpegStream image; struct nvjpegDecodeParams params; };
struct nvjpegBufferDevice { struct nvjpegBufferPinned content; };
struct nvjpegJpegState { nvjpegBufferPinned_t pinned; nvjpegBufferDevice_t device; int phase, batch_size, format; };
struct work { nvjpegBufferPinned_t from; nvjpegBufferDevice_t to; nvjpegDecodeParams_t params; nvjpegImage_t target; };

static void leave(j_common_ptr info) { longjmp(*(jmp_buf *)info->client_data, 1); }
static void keep_quiet(j_common_ptr info) { (void)info; }

/* Reads the header, and the pixels too if there is a target. */
static nvjpegStatus_t read_jpeg(struct nvjpegJpegStream *image, nvjpegDecodeParams_t params, nvjpegImage_t *target) {
    struct jpeg_decompress_struct info;
    struct jpeg_error_mgr errors;
    jmp_buf jump;
    info.err = jpeg_std_error(&errors), errors.error_exit = leave, errors.output_message = keep_quiet;
    info.client_data = &jump;
    if (setjmp(jump)) return jpeg_destroy_decompress(&info), NVJPEG_STATUS_BAD_JPEG;
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, image->data, image->size);
    jpeg_read_header(&info, TRUE);
    image->width = info.image_width, image->height = info.image_height, image->progressive = info.progressive_mode;
    if (target) {
        int whole = params->width < 0, width = whole ? image->width : params->width;
        int end = whole ? image->height : params->y + params->height, format = params->format;
        info.out_color_space = format == NVJPEG_OUTPUT_Y ? JCS_GRAYSCALE : format == NVJPEG_OUTPUT_BGRI ? JCS_EXT_BGR : JCS_RGB;
        jpeg_start_decompress(&info);
        int channels = info.output_components;
        JSAMPARRAY row = info.mem->alloc_sarray((j_common_ptr)&info, JPOOL_IMAGE, image->width * channels, 1);
        for (int y = 0; y < end; y++) {
            jpeg_read_scanlines(&info, row, 1);
            if (y >= params->y)
                memcpy(target->channel[0] + (y - params->y) * target->pitch[0], row[0] + params->x * channels, width * channels);
        }
    }
    return jpeg_destroy_decompress(&info), NVJPEG_STATUS_SUCCESS;
}

static int outside(struct nvjpegJpegStream *image, nvjpegDecodeParams_t p) {
    return p->x < 0 || p->y < 0 || !p->width || p->x + p->width > image->width || p->y + p->height > image->height;
}
static void run_transfer(void *work) { ((struct work *)work)->to->content = *((struct work *)work)->from; }
static void run_decode(void *argument) {
    struct work *work = argument;
    nvjpegDecodeParams_t params = work->params ? work->params : &work->to->content.params;
    struct nvjpegJpegStream *image = &work->to->content.image;
    if (read_jpeg(image, NULL, NULL) || outside(image, params)) double_misuses++;
    else read_jpeg(image, params, &work->target);
}
static void later(cudaStream_t stream, void (*run)(void *), struct work work) {
    double_enqueue(stream, run, memcpy(malloc(sizeof work), &work, sizeof work));
}

nvjpegStatus_t nvjpegGetProperty(libraryPropertyType type, int *value) { return *value = type == MAJOR_VERSION, 0; }
nvjpegStatus_t nvjpegCreateEx(nvjpegBackend_t backend, nvjpegDevAllocator_t *device, nvjpegPinnedAllocator_t *pinned,
                              unsigned flags, nvjpegHandle_t *handle) {
    MISUSE(device || pinned || flags != (NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION))
    if (backend == NVJPEG_BACKEND_HARDWARE && !double_has_engine) return NVJPEG_STATUS_ARCH_MISMATCH;
    return CREATE(handle), (*handle)->backend = backend, 0;
}
nvjpegStatus_t nvjpegGetHardwareDecoderInfo(nvjpegHandle_t h, unsigned *engines, unsigned *cores) { return *engines = 1, *cores = 5, 0; }
nvjpegStatus_t nvjpegDecoderCreate(nvjpegHandle_t h, nvjpegBackend_t b, nvjpegJpegDecoder_t *d) { return CREATE(d), (*d)->backend = b, 0; }
nvjpegStatus_t nvjpegDecoderStateCreate(nvjpegHandle_t h, nvjpegJpegDecoder_t d, nvjpegJpegState_t *s) { return CREATE(s); }
nvjpegStatus_t nvjpegJpegStateCreate(nvjpegHandle_t h, nvjpegJpegState_t *s) { return CREATE(s); }
nvjpegStatus_t nvjpegJpegStreamCreate(nvjpegHandle_t h, nvjpegJpegStream_t *s) { return CREATE(s); }
nvjpegStatus_t nvjpegDecodeParamsCreate(nvjpegHandle_t h, nvjpegDecodeParams_t *p) { return CREATE(p); }
nvjpegStatus_t nvjpegBufferPinnedCreate(nvjpegHandle_t h, nvjpegPinnedAllocator_t *a, nvjpegBufferPinned_t *b) { return CREATE(b); }
nvjpegStatus_t nvjpegBufferDeviceCreate(nvjpegHandle_t h, nvjpegDevAllocator_t *a, nvjpegBufferDevice_t *b) { return CREATE(b); }
nvjpegStatus_t nvjpegDestroy(nvjpegHandle_t h) DESTROY(h)
nvjpegStatus_t nvjpegDecoderDestroy(nvjpegJpegDecoder_t d) DESTROY(d)
nvjpegStatus_t nvjpegJpegStateDestroy(nvjpegJpegState_t s) DESTROY(s)
nvjpegStatus_t nvjpegJpegStreamDestroy(nvjpegJpegStream_t s) DESTROY(s)
nvjpegStatus_t nvjpegDecodeParamsDestroy(nvjpegDecodeParams_t p) DESTROY(p)
nvjpegStatus_t nvjpegBufferPinnedDestroy(nvjpegBufferPinned_t b) DESTROY(b)
nvjpegStatus_t nvjpegBufferDeviceDestroy(nvjpegBufferDevice_t b) DESTROY(b)

nvjpegStatus_t nvjpegDecodeParamsSetOutputFormat(nvjpegDecodeParams_t p, nvjpegOutputFormat_t format) {
    MISUSE(format != NVJPEG_OUTPUT_Y && format != NVJPEG_OUTPUT_RGBI && format != NVJPEG_OUTPUT_BGRI)
    return p->format = format, 0;
}
nvjpegStatus_t nvjpegDecodeParamsSetROI(nvjpegDecodeParams_t p, int x, int y, int width, int height) {
    return p->x = x, p->y = y, p->width = width, p->height = height, 0;
}
nvjpegStatus_t nvjpegJpegStreamParseHeader(nvjpegHandle_t h, const unsigned char *data, size_t size, nvjpegJpegStream_t s) {
    return s->data = data, s->size = size, s->whole = 0, read_jpeg(s, NULL, NULL);
}
nvjpegStatus_t nvjpegJpegStreamParse(nvjpegHandle_t h, const unsigned char *data, size_t size, int metadata, int save,
                                     nvjpegJpegStream_t s) {
    return s->data = data, s->size = size, s->whole = 1, read_jpeg(s, NULL, NULL);
}
nvjpegStatus_t nvjpegJpegStreamGetFrameDimensions(nvjpegJpegStream_t s, unsigned *width, unsigned *height) {
    return *width = s->width, *height = s->height, 0;
}
nvjpegStatus_t nvjpegDecoderJpegSupported(nvjpegJpegDecoder_t d, nvjpegJpegStream_t s, nvjpegDecodeParams_t p, int *refused) {
    return *refused = d->backend == NVJPEG_BACKEND_GPU_HYBRID && s->progressive, 0;
}
nvjpegStatus_t nvjpegStateAttachPinnedBuffer(nvjpegJpegState_t s, nvjpegBufferPinned_t b) { return s->pinned = b, s->phase = 1, 0; }
nvjpegStatus_t nvjpegDecodeJpegHost(nvjpegHandle_t h, nvjpegJpegDecoder_t d, nvjpegJpegState_t s, nvjpegDecodeParams_t p,
                                    nvjpegJpegStream_t image) {
    MISUSE(s->phase != 1 || !image->whole || outside(image, p) || h->backend == NVJPEG_BACKEND_HARDWARE)
    if (double_status) return double_status;
    return s->pinned->image = *image, s->pinned->params = *p, s->phase = 2, 0;
}
nvjpegStatus_t nvjpegStateAttachDeviceBuffer(nvjpegJpegState_t s, nvjpegBufferDevice_t b) {
    MISUSE(s->phase != 2)
    return s->device = b, s->phase = 3, 0;
}
nvjpegStatus_t nvjpegDecodeJpegTransferToDevice(nvjpegHandle_t h, nvjpegJpegDecoder_t d, nvjpegJpegState_t s,
                                                nvjpegJpegStream_t image, cudaStream_t stream) {
    MISUSE(s->phase != 3)
    return later(stream, run_transfer, (struct work){.from = s->pinned, .to = s->device}), s->phase = 4, 0;
}
nvjpegStatus_t nvjpegDecodeJpegDevice(nvjpegHandle_t h, nvjpegJpegDecoder_t d, nvjpegJpegState_t s, nvjpegImage_t *target,
                                      cudaStream_t stream) {
    MISUSE(s->phase != 4)
    double_single_images++;
    return later(stream, run_decode, (struct work){.to = s->device, .target = *target}), s->phase = 0, 0;
}

nvjpegStatus_t nvjpegDecodeBatchedSupportedEx(nvjpegHandle_t h, nvjpegJpegStream_t s, nvjpegDecodeParams_t p, int *refused) {
    MISUSE(h->backend != NVJPEG_BACKEND_HARDWARE)
    return *refused = s->progressive || s->width < 16, 0;
}
nvjpegStatus_t nvjpegDecodeBatchedInitialize(nvjpegHandle_t h, nvjpegJpegState_t s, int size, int threads, nvjpegOutputFormat_t format) {
    MISUSE(size < 1 || threads < 1)
    return s->batch_size = size, s->format = format, 0;
}
nvjpegStatus_t nvjpegDecodeBatchedEx(nvjpegHandle_t h, nvjpegJpegState_t s, const unsigned char *const *data, const size_t *sizes,
                                     nvjpegImage_t *targets, nvjpegDecodeParams_t *params, cudaStream_t stream) {
    MISUSE(!s->batch_size || h->backend != NVJPEG_BACKEND_HARDWARE)
    if (double_batch_status) return s->batch_size = 0, double_batch_status;
    for (int n = 0; n < s->batch_size; n++, double_batched_images++) {
        MISUSE((int)params[n]->format != s->format)
        nvjpegBufferDevice_t buffer = calloc(1, sizeof *buffer);
        buffer->content.image.data = data[n], buffer->content.image.size = sizes[n];
        later(stream, run_decode, (struct work){.to = buffer, .params = params[n], .target = targets[n]});
    }
    return 0;
}
