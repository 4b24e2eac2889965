/* Making a struct and its proc from a list of fields, ((type)(name))((type)(name))... */
#ifndef CALORIS_MERCURY_MACROS_H
#define CALORIS_MERCURY_MACROS_H

#include "types.h"

#define HG_PASTE_(a, b) HG_PASTE_NOW_(a, b)
#define HG_PASTE_NOW_(a, b) a##b

/* Margo uses this one macro of Boost's. If Boost is there, its own must not be defined twice. */
#if defined(__has_include)
#if __has_include(<boost/preprocessor/cat.hpp>)
#include <boost/preprocessor/cat.hpp>
#endif
#endif
#ifndef BOOST_PP_CAT
#define BOOST_PP_CAT(a, b) HG_PASTE_(a, b)
#endif

#define HG_KEEP_(x) x

/* A macro cannot expand to itself, so two take turns along the list. The name that is left over at its
 * end gets END pasted on, and so vanishes. */
#define HG_MEMBER_(type) type HG_KEEP_
#define HG_MEMBERS_A_(field) HG_MEMBER_ field; HG_MEMBERS_B_
#define HG_MEMBERS_B_(field) HG_MEMBER_ field; HG_MEMBERS_A_
#define HG_MEMBERS_A_END
#define HG_MEMBERS_B_END

#define HG_STEP_(type) if (hg_code_ == HG_SUCCESS) hg_code_ = HG_PASTE_(hg_proc_, type) HG_STEP_ARGUMENTS_
#define HG_STEP_ARGUMENTS_(name) (hg_proc_, &hg_value_->name)
#define HG_STEPS_A_(field) HG_STEP_ field; HG_STEPS_B_
#define HG_STEPS_B_(field) HG_STEP_ field; HG_STEPS_A_
#define HG_STEPS_A_END
#define HG_STEPS_B_END

#define HG_CLOSE_(...) HG_CLOSE_NOW_(__VA_ARGS__)
#define HG_CLOSE_NOW_(...) __VA_ARGS__##END

/* Defines hg_proc_TYPE for a struct that exists. It stops at the first field that fails. */
#define MERCURY_GEN_STRUCT_PROC(type, fields) \
    __attribute__((unused)) static HG_INLINE hg_return_t HG_PASTE_(hg_proc_, type)(hg_proc_t hg_proc_, void *hg_data_) { \
        type *hg_value_ = (type *)hg_data_; \
        hg_return_t hg_code_ = HG_SUCCESS; \
        HG_CLOSE_(HG_STEPS_A_ fields) \
        return hg_code_; \
    }

/* Defines the struct too. */
#define MERCURY_GEN_PROC(type, fields) \
    typedef struct { HG_CLOSE_(HG_MEMBERS_A_ fields) } type; \
    MERCURY_GEN_STRUCT_PROC(type, fields)

#define MERCURY_REGISTER(hg_class, name, in_type, out_type, handler) \
    HG_Register_name(hg_class, name, HG_PASTE_(hg_proc_, in_type), HG_PASTE_(hg_proc_, out_type), handler)

#endif
