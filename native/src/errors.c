#include "model.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[512];

llmc_status fail(llmc_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

const char *llmc_last_error(void) { return message; }
