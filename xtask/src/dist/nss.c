/*
 * Linked into each static binary. Static glibc would load the modules that the host's
 * nsswitch.conf names, and some crash it: https://github.com/rust-lang/rust/issues/100711
 * These services are built in.
 */
#include <nss.h>

__attribute__((constructor)) static void use_built_in_name_services(void)
{
	__nss_configure_lookup("hosts", "files dns");
	__nss_configure_lookup("passwd", "files");
	__nss_configure_lookup("group", "files");
}
