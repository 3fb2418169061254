/* Linked into the static binaries. A static glibc would load whichever modules the machine's
 * nsswitch.conf names, and those can crash it, since they are built for another glibc. So it keeps
 * to the two that it has built in: /etc/hosts and DNS. */
#include <nss.h>

#if !__GLIBC_PREREQ(2, 34)
#error "the static build needs glibc 2.34 or later, which has those resolvers built in"
#endif

__attribute__((constructor)) static void keep_to_built_in_resolvers(void) {
    __nss_configure_lookup("hosts", "files dns");
}
