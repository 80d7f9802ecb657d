// What a reload keeps: the mode, the drafts and the settings, each tab its own. Never the API key.

export function kept(name) {
  try {
    return sessionStorage.getItem(`lockstep.${name}`);
  } catch {
    return null; // the browser allows no storage
  }
}

export function keep(name, text) {
  try {
    sessionStorage.removeItem(`lockstep.${name}`); // so that a text too long to keep leaves no older one
    sessionStorage.setItem(`lockstep.${name}`, text);
  } catch {
    // The page works without it.
  }
}
