/* ibpy.bench._load: the benchmark's load generator. _load.pyi describes each function. */
#include "load.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ibpy.bench._load",
    .m_size = -1,
    .m_methods = socket_methods,
};

PyMODINIT_FUNC PyInit__load(void)
{
    pattern_init();
    PyObject *module = verbs_init() ? NULL : PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, verbs_methods) ||
                   PyModule_AddFunctions(module, device_methods)))
        Py_CLEAR(module);
    return module;
}
