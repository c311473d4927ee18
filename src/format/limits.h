/* What a model file may hold. Each limit is far above any published model's needs, and is checked before any work or
 * allocation that depends on it. */
#ifndef WN_FORMAT_LIMITS_H
#define WN_FORMAT_LIMITS_H

#define WN_GGUF_MAX_PARTS 1024
#define WN_GGUF_MAX_HEADER_BYTES (1u << 28) /* a part's metadata and tensor list */
#define WN_GGUF_MAX_KEYS (1u << 16)
#define WN_GGUF_MAX_KEY_BYTES 65535u
#define WN_GGUF_MAX_ARRAY_ITEMS (1u << 24)
#define WN_GGUF_MAX_ARRAY_DEPTH 8
#define WN_GGUF_MAX_TENSORS (1u << 18) /* in all parts together */
#define WN_GGUF_MAX_NAME_BYTES 255u    /* a tensor's */
#define WN_GGUF_MAX_AXES 4
#define WN_GGUF_MAX_AXIS 2147483647u
#define WN_GGUF_MAX_VALUES (1ull << 44)  /* in one tensor */
#define WN_GGUF_MAX_OFFSET (1ull << 48)  /* of a tensor in its part */
#define WN_GGUF_MAX_ALIGNMENT (1u << 21) /* and so the most padding between tensors */

#endif
